"""The training benchmark."""
