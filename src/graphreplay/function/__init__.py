"""The decorator: signatures, guards, effects and reports. Imports no framework."""
