"""Libraries that a script uses beside its training, each carried on across attempts."""
