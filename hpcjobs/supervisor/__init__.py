"""One process in each allocation: it watches attempts, and decides what follows each. No torch."""
