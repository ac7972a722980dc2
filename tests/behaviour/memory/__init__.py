"""What graphs keep alive, and when they let go."""
