"""What both the supervisor and the login node do to a run: chain its jobs, release others, notify."""
