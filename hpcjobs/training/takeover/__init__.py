"""In a job with a command, each Python that the shell starts hands its script over to the node's launcher."""
