"""`hpcjobs --host CLUSTER COMMAND`: the same command, run on the cluster through ssh."""
