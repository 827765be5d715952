"""What ranks and `hpcjobs sync` both need to know about wandb's files and server."""
