"""CUDA graph capture and replay: one decorator, with manual graphs beneath it."""

from graphreplay.errors import CaptureError, FallbackWarning, GraphError, InputError, UnsupportedError
from graphreplay.function.check import check
from graphreplay.function.report import Report
from graphreplay.function.wrapper import graphed, release, report
from graphreplay.graph.manual import Graph, capture, is_supported
from graphreplay.graph.pool import Pool

__all__ = [
    "CaptureError",
    "FallbackWarning",
    "Graph",
    "GraphError",
    "InputError",
    "Pool",
    "Report",
    "UnsupportedError",
    "capture",
    "check",
    "graphed",
    "is_supported",
    "release",
    "report",
]
