"""The manual graphs, and the stream capture, memory and ordering that the decorator's CUDA backends share with them."""
