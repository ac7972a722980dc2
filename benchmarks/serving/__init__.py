"""Changing shapes, decoding, loops and eager calls, each beside its peers."""
