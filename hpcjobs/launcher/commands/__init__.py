"""A launcher's part in a job with a command: the shell, and the ranks of the Python commands that it starts."""
