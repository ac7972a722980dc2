"""The user's values: taking containers apart, flattening arguments into a signature, comparing."""
