"""Writing, reading and merging the ranks' logs."""
