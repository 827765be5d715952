"""The core: when a fit saves and stops, and the order in which it is restored. It knows no framework."""
