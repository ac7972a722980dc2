"""What a graphed function remembers: for each signature, its warm-up records and captured graphs."""
