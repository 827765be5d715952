"""What is known of a run's checkpoints without loading them."""
