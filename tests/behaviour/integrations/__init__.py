"""PyTorch's compilers, and model libraries."""
