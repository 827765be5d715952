"""This folder is put on the PYTHONPATH of helper processes that ignore SIGTERM."""
