"""Components that the adapters share: weights, the place in the data, curves and the script's own files."""
