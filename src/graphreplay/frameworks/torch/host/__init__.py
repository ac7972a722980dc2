"""The PyTorch side of the host program: CPU tensors, reads of device values, and changing numbers in ops."""
