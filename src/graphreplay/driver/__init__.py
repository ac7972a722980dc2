"""The only code that calls CUDA. Handles cross this boundary as plain integers."""
