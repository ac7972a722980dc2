"""Graph breaks, at which the host steps in, and conditional nodes."""
