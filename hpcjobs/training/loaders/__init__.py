"""Data loaders that can be saved and restored in the middle of an epoch."""
