"""PyTorch's ops beside other libraries' kernels, in one function."""
