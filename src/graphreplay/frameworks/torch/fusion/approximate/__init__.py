"""What optimize="fast" adds: rules that may round in other ways than PyTorch, and the test of their results."""
