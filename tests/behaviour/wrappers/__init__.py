"""What can be wrapped, with which options, and how the wrapper behaves as an object."""
