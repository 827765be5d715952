"""A rank as a process: its place in the job, its signals, its errors and its connection to the other ranks."""
