"""A script's own training loop, in two ways: with `context().loop`, or as hpcjobs finds it."""
