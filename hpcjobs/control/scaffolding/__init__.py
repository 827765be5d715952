"""Write files for a user to start from: job files, templates and site profiles."""
