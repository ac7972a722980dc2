"""The backend for libraries that have an `Adapter`. It sees no ops, only arrays and the captured graph."""
