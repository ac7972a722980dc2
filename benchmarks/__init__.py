"""graphreplay against its peers on six inference workloads. Run `python -m benchmarks --help` in the checkout."""
