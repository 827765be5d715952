"""The adapter for loops that the script has written itself, on torch, Accelerate or Fabric."""
