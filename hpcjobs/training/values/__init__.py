"""Tools for the values that a checkpoint holds: tensors, random generators, digests and packing."""
