"""State that a function reads: a change to it is noticed before a replay."""
