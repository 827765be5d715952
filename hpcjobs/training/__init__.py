"""Inside a rank: run the script, and make its training stop, save and resume exactly."""
