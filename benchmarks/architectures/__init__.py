"""Times many architectures beside a graph by hand. Run `python -m benchmarks.architectures --help` in the checkout."""
