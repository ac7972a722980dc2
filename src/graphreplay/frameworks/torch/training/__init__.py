"""Autograd, optimizers and collectives."""
