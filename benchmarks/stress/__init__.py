"""The library under stress: `python -m benchmarks.stress`."""
