"""CUDA graph capture and replay: one decorator, with manual graphs beneath it."""

from graphreplay import adapters
from graphreplay.errors import CaptureError, FallbackWarning, GraphError, InputError, UnsupportedError
from graphreplay.frameworks import capturable
from graphreplay.function.check import check
from graphreplay.function.flow.control import cond, eager, switch, while_loop
from graphreplay.function.phases import phase
from graphreplay.function.precapture import precapture
from graphreplay.function.serving.buckets import Buckets
from graphreplay.function.wrapper import graphed, release, report
from graphreplay.graph.current_streams import current_stream
from graphreplay.graph.manual import Graph, capture, is_supported
from graphreplay.graph.pool import Pool
from graphreplay.graph.session import current_capture
from graphreplay.graph.static import StaticGraph
from graphreplay.graph.updating import UpdatingGraph
from graphreplay.reporting.report import Report

__all__ = [
    "Buckets",
    "CaptureError",
    "FallbackWarning",
    "Graph",
    "GraphError",
    "InputError",
    "Pool",
    "Report",
    "StaticGraph",
    "UnsupportedError",
    "UpdatingGraph",
    "adapters",
    "capturable",
    "capture",
    "check",
    "cond",
    "current_capture",
    "current_stream",
    "eager",
    "graphed",
    "is_supported",
    "phase",
    "precapture",
    "release",
    "report",
    "switch",
    "while_loop",
]
