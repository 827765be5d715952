"""Writing, verifying and loading checkpoints. `backend.py` is the interface."""
