"""Pads changing shapes up to a few sizes, and checks that this changes no result."""
