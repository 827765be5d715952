"""The script's wandb runs, each carried on across attempts. Nothing here imports wandb before the script does."""
