"""Calls that cannot be captured run eagerly, and say why."""
