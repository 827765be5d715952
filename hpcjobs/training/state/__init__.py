"""Tools for the values that a checkpoint holds: random generators, digests, packing, and the check for NaN."""
