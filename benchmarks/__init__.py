"""graphreplay against its peers on inference and training. Run `python -m benchmarks --help` in the checkout."""
