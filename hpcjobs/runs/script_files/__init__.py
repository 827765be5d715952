"""One record of the script's files: what each run has read and written, whose each file is, and the frozen inputs."""
