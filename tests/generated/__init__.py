"""Generated programs, compared with their plain runs."""
