"""Finding out what a graphed function did."""
