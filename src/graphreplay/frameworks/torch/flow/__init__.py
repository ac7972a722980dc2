"""Graphs that are cut where the host must step in, and conditional nodes."""
