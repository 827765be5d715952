"""What supervisor, launcher and ranks share on a node. Nothing here imports torch."""
