"""One process on each node: it imports torch once, forks the ranks, and reports on them."""
