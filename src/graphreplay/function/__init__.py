"""The decorator. `dispatch.py` shows a whole call. Arrays are opaque here, and no framework is imported."""
