"""What PyTorch's CUDA kernels compute, bit for bit, as code for fused kernels."""
