"""Adding an array library: subclass `Adapter`, and `register` an instance."""

from graphreplay.graph.adapters import Adapter, register
from graphreplay.graph.layouts import Layout

__all__ = ["Adapter", "Layout", "register"]
