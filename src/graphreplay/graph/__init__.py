"""Manual capture, and the pieces of it that the decorator's CUDA backend builds on."""
