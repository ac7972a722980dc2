"""Threads, signal handlers and finalizers."""
