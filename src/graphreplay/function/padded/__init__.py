"""Takes a call through its bucket's graph, and checks that the padding changes no result."""
