"""Kernels that no PyTorch op launches: those of libraries with an `Adapter`, and raw CUDA."""
