"""Pure functions over a program. No CUDA, no framework."""
