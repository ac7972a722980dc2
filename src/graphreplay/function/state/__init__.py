"""Python state as an implicit argument: finding it, guarding it, and seeing what a call does to it."""
