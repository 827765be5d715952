"""A module of the script's that it imports only during training."""

COUNTS = {"calls": 1}
