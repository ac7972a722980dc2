"""Chooses a few sizes for changing shapes, pads arguments up to them, and cuts results back."""
