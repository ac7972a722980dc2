"""Counts and reasons as calls add to them, and the report on them as text or HTML."""
