"""Job files, site profiles and flags, resolved to one validated `JobSpec`."""
