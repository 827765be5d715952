"""A rank's part in the record of the script's files. No adapter knows of it."""
