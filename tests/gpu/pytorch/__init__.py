"""The CUDA backend for PyTorch."""
