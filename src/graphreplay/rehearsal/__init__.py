"""The CPU backend: the same contract as a CUDA graph, and the same ways to go stale, with no GPU."""
