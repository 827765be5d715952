"""What a job runs: the script's source, its arguments and its interpreter."""
