"""Autograd and optimizers."""
