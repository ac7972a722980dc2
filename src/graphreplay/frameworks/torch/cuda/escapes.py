"""Noticing kernels that foreign code launches outside the capture, where they run once and never again."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from graphreplay.driver import graphs, nodes, streams
from graphreplay.frameworks.torch import private
from graphreplay.graph.pictures import Label
from graphreplay.ir.picture import Source, source_here
from graphreplay.reasons import Refusal, reason_among, stack_places


class Escapes:
    """Counts the graph's nodes around each op. Code that was handed a tensor must add some of its own."""

    def __init__(self, stream: int, on_foreign: Callable[[range], None]) -> None:
        self._on_foreign = on_foreign
        self._graph = streams.graph_under_capture(stream)
        self.nodes = 0
        self.foreign_nodes = 0
        self.unknown_nodes = 0  # foreign, and not from a compiler that says what it writes
        self.unknown_ranges: list[range] = []  # those of this graph alone, without its bodies
        self.custom_op_ranges: list[range] = []
        self.in_compiled_code = False
        self.labels: list[Label] = []
        self.source: Source | None = None  # of the foreign code that is running, if that is known
        self._awaited: dict[int | None, tuple[str, list[tuple[str, int]]]] = {}

    def expect_launch(self, tensor: torch.Tensor | None, what: str) -> None:
        self.count_foreign()
        self.source = source_here()
        storage = None if tensor is None else private.storage_id(tensor)
        self._awaited.setdefault(storage, (what, stack_places(sys._getframe())))

    def count_foreign(self) -> None:
        """Call between ops: any node that is new came from other code."""
        added = self.count_own()
        if added:
            self.foreign_nodes += len(added)
            if not self.in_compiled_code:
                self.unknown_nodes += len(added)
                self.unknown_ranges.append(added)
            self._on_foreign(added)
            self.labels.append(Label(added, "", self.source or source_here()))
            self._awaited.clear()

    def count_own(self) -> range:
        before, self.nodes = self.nodes, graphs.node_count(self._graph)
        return range(before, self.nodes)

    def follow(self, stream: int) -> int:
        """The stream's capture goes on in a new graph. Returns the number of nodes in the old one."""
        count = self.count_own().stop
        self._graph, self.nodes = streams.graph_under_capture(stream), 0
        self.unknown_ranges, self.custom_op_ranges = [], []
        return count

    def handles(self, ranges: list[range]) -> list[Any]:
        found = nodes.nodes_of(self._graph) if ranges else []
        return [found[index] for each in ranges for index in each]

    def check(self, tensors: list[torch.Tensor] | None = None) -> None:
        """Raise if a launch is still awaited on one of these tensors, or with None, on any."""
        if self._awaited:
            storages = self._awaited if tensors is None else map(private.storage_id, tensors)
            for what, places in (self._awaited[storage] for storage in storages if storage in self._awaited):
                message = f"{what}, but no kernel of that code reached the capturing stream"
                raise Refusal(reason_among("other_stream", message, places))
