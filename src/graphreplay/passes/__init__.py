"""Pure functions over a trace of a capture. No CUDA, no framework."""

# The benchmarks take passes out of this set to show what each one gives.
ENABLED = {"folding", "rewiring", "rebinding"}
