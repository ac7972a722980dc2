"""The PyTorch adapter. The rehearsal backend shares all of it that does not need a GPU."""
