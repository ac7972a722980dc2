"""Replacing the captured chain by the dependencies that the data requires."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from graphreplay.driver import memory, nodes, streams
from graphreplay.frameworks.torch.cuda.bench import Bench, identical
from graphreplay.graph.clone import GraphClone
from graphreplay.ir.spans import Span
from graphreplay.passes import dependencies, edges
from graphreplay.passes.dependencies import Predecessors
from graphreplay.passes.sites import Site, sites_in
from graphreplay.passes.trace import Unit

# For each candidate: how many branches may run at once, and whether the critical path goes first.
CANDIDATES: tuple[tuple[int | None, bool], ...] = ((None, False), (None, True), (4, True))
# A candidate must win by more than the timing's noise.
MARGIN = 0.995
_PROOF_LAUNCHES = 2
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_addmm_activation"}
_CANARY, _SLICE_GRAIN = 0xA5, 1 << 16


@dataclasses.dataclass
class Rewired:
    clone: GraphClone
    note: str


class Rewiring:
    def __init__(
        self,
        new_draft: Callable[[], GraphClone],
        chain: GraphClone,
        units: Sequence[Unit],
        workspaces: Sequence[Span],
        bench: Bench,
    ) -> None:
        self._new_draft, self._chain, self._workspaces, self._bench = new_draft, chain, workspaces, bench
        self._units = [dataclasses.replace(unit, writes=list(unit.writes)) for unit in units]
        self._moves: list[tuple[Site, int]] = []
        self._sliced = False

    def best(self, reference: list[torch.Tensor] | None) -> Rewired | str:
        """The fastest rewired graph, or why the chain stays. No `reference` means that the chain's results vary."""
        if (fault := nodes.edge_data_fault()) is not None:
            return fault
        captured = self._chain.edges()
        if not edges.follows_trace(self._units, len(self._chain.nodes), captured):
            return "its nodes could not be matched with its ops"
        if dependencies.is_chain(dependencies.predecessors(self._units)):
            return "no two of its ops are independent"
        self._account_for_workspaces(can_slice=reference is not None)
        required = dependencies.predecessors(self._units)
        costs = [len(unit.nodes) for unit in self._units]
        urgent = [node for index in dependencies.critical_path(required, costs) for node in self._units[index].nodes]
        candidates = []
        for lanes, prioritized in CANDIDATES:
            order = required if lanes is None else dependencies.limited_to(lanes, required, costs)
            note = f", {lanes} branches at most" * (lanes is not None) + ", critical path first" * prioritized
            candidates.append(Rewired(self._draft(order, captured, urgent if prioritized else ()), note))
        chain_seconds, *seconds = self._seconds([self._chain, *(each.clone for each in candidates)])
        best = candidates[seconds.index(min(seconds))]
        if min(seconds) > MARGIN * chain_seconds:
            return "the chain was as fast"
        for _ in range(_PROOF_LAUNCHES if reference is not None else 0):
            if not identical(self._bench.outcome(best.clone.launch), reference or ()):
                return "its results differed in a trial"
        best.note = (
            f"{chain_seconds / min(seconds):.2f}x in a trial{best.note}" + ", a workspace per branch" * self._sliced
        )
        return best

    def _seconds(self, drafts: Sequence[GraphClone]) -> list[float]:
        self._bench.load()
        return self._bench.seconds([functools.partial(clone.launch, self._bench.stream) for clone in drafts])

    def _draft(self, before: Predecessors, captured: set[edges.Edge], urgent: Sequence[int]) -> GraphClone:
        clone = self._new_draft()
        clone.set_edges(edges.rewired(self._units, before, captured))
        moved = {}
        for site, start in self._moves:
            parameters = moved[site.node] = clone.parameters(site.node)
            assert parameters is not None
            parameters.words[site.word] = start + site.offset
        for parameters in moved.values():
            assert parameters is not None
            parameters.apply_to_graph()
        if urgent:
            clone.prioritize(urgent)
        clone.instantiate()
        return clone

    def _account_for_workspaces(self, can_slice: bool) -> None:
        """cuBLAS kernels share scratch memory that no schema shows. Its address is in their parameters."""
        callers = [unit for unit in self._units if unit.understood and unit.calls_library]
        for unit in callers:
            unit.understood = all(self._chain.words(node) is not None for node in unit.nodes)
        for workspace in self._workspaces:
            users = [(unit, sites) for unit in callers if (sites := sites_in(unit.nodes, self._chain.words, workspace))]
            sliceable = can_slice and len(users) > 1 and all(unit.name in _MATRIX_PRODUCTS for unit, _ in users)
            whole = workspace[1] - workspace[0]
            size = self._used_bytes(workspace, users) if sliceable else whole
            for turn, (unit, sites) in enumerate(users):
                start = workspace[0] + turn % (whole // size) * size
                unit.writes.append((start, start + size))
                if start != workspace[0]:
                    self._moves += [(site, start) for site in sites]
                    self._sliced = True

    def _used_bytes(self, workspace: Span, users: list[tuple[Unit, list[Site]]]) -> int:
        """How much of it matrix products use follows from their shapes, so one launch shows it."""
        bench, (start, end) = self._bench, workspace
        memory.fill(start, _CANARY, end - start, bench.stream)
        bench.outcome(self._chain.launch)
        streams.synchronize(bench.stream)
        written = len(memory.read(start, end - start).rstrip(bytes([_CANARY])))
        used = max(written, *(site.offset for _, sites in users for site in sites))
        return min((used // _SLICE_GRAIN + 2) * _SLICE_GRAIN, end - start)
