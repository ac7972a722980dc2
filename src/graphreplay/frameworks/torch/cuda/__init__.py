"""The part of the PyTorch adapter that needs a GPU."""
