"""Varying shapes and numbers, and capturing ahead of time."""
