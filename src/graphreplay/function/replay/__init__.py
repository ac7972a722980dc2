"""Replaying a cached graph: the fast path, graph breaks, checkpoints and the backward pass."""
