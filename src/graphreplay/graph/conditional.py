"""Conditional nodes. One runs one of its bodies, or repeats its only one, as a value on the device says.

A body is captured apart, and added as a child graph. If it were captured in place and that capture were invalidated,
the driver would free the body under its node and crash (NVIDIA/cuda-python#2918). A child graph cannot hold a
conditional node, so a body is split into pieces around each nested one.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from graphreplay.driver import conditionals, graphs, streams
from graphreplay.errors import UnsupportedError
from graphreplay.graph import cleanup
from graphreplay.graph.framework import discard_capture


class BodyGraphs(cleanup.Finalized):
    """The graphs that a node's bodies were copied from. Handles of their nodes are valid while this lives."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.graphs: list[int] = []

    def finalize(self) -> None:
        for graph in self.graphs:
            cleanup.after_all_captures(self._device, functools.partial(graphs.destroy, graph))


class _Body:
    """A chain of pieces and nested nodes."""

    def __init__(self, graph: int, stream: int, body_graphs: BodyGraphs) -> None:
        self.graph, self._stream, self._body_graphs = graph, stream, body_graphs
        self._last: list[Any] = []

    def begin_piece(self) -> None:
        streams.begin_capture(self._stream, "relaxed")

    def end_piece(self) -> None:
        self._body_graphs.graphs.append(piece := streams.end_capture(self._stream))
        if graphs.node_count(piece):
            self._last = [graphs.add_child(self.graph, self._last, piece)]

    def add_node(self, handle: Any, kind: str, size: int) -> list[int]:
        self.end_piece()
        node, bodies = conditionals.add_node(self.graph, self._last, handle, kind, size)
        self._last = [node]
        self.begin_piece()
        return bodies


_open_bodies: dict[int, _Body] = {}  # by stream


class Conditional:
    """Made while `stream` is captured. The choice is a bool or an int32, and the counter an int64 that ends a loop."""

    def __init__(self, device: int, stream: int, branches: int | None, choice: int, width: int, counter: int) -> None:
        kind = "WHILE" if branches is None else "IF" if width == 1 else "SWITCH"
        if cause := conditionals.unsupported_cause(kind, device):
            raise UnsupportedError(cause)
        self._device, self._counter, self.body_graphs = device, counter, BodyGraphs(device)
        outer = _open_bodies.get(stream)
        self._handle = conditionals.create_handle(outer.graph if outer else streams.graph_under_capture(stream))
        conditionals.set_conditional(device, stream, self._handle, choice, width, counter)
        add_node = outer.add_node if outer else functools.partial(conditionals.capture_node, stream)
        self._bodies = add_node(self._handle, kind, branches or 1)
        if kind == "IF":
            self._bodies.reverse()

    @contextlib.contextmanager
    def body(self, index: int, stream: int) -> Iterator[None]:
        """Captures another stream into the body for that choice."""
        body = _Body(self._bodies[index], stream, self.body_graphs)
        # The warm-up may never have come this way, so libraries may have yet to set themselves up.
        with streams.relaxed():
            body.begin_piece()
            _open_bodies[stream] = body
            try:
                yield
                body.end_piece()
            finally:
                del _open_bodies[stream]
                if streams.capture_status(stream) != "none":
                    discard_capture(stream)

    def again(self, stream: int, flag: int) -> None:
        conditionals.set_conditional(self._device, stream, self._handle, flag, 1, self._counter)
