"""What can be done to runs from the login node. The command line only parses, calls these and prints."""
