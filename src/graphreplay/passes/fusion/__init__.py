"""Fusing ops into generated CUDA kernels. A framework supplies each op's arithmetic, as `Store`s."""
