"""An adapter for each way of training. It says when things happen and where they are; `resume` does the rest."""
