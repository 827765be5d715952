"""`hpcjobs sync`: upload from the login node what wandb logged offline."""
