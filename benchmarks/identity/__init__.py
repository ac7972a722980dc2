"""Shows that the passes change no bit. Run `python -m benchmarks.identity --help` in the checkout."""
