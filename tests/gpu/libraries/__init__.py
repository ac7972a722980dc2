"""CuPy, Numba and raw launches. These tests run again in a process that cannot import PyTorch."""
