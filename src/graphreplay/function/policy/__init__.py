"""Decides whether a call with no graph runs plainly, warms up or is captured."""
