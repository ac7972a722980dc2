"""Code as people write it, beside eager and beside a hand-written graph of the same work with its Python cleaned up."""
