"""Graph breaks and conditional nodes."""
