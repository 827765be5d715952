"""Find the checkpoints that a script wrote by itself, and keep them through a restart."""
