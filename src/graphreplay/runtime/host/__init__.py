"""Following changing numbers and host arrays through a capture, by stand-ins that record what is done to them."""
