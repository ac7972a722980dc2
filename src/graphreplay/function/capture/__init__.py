"""Warm-up and capture: the slow calls, which run under the observer."""
