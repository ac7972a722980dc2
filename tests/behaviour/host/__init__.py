"""State that a function changes: each call takes effect exactly once."""
