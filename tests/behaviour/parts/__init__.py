"""Modules that replay inside a function that falls back."""
