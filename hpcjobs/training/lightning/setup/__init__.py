"""Fit a Trainer to the allocation: its devices, its strategy and `prepare_data`."""
