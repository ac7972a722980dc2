"""The recorded program and what is derived from it. No framework, no CUDA."""
