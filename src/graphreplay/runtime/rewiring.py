"""Replacing the captured chain by the dependencies that the data requires."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphreplay.driver import device_memory, nodes, streams
from graphreplay.graph.clone import GraphClone
from graphreplay.ir.spans import Span
from graphreplay.passes import dependencies
from graphreplay.passes.dependencies import Predecessors
from graphreplay.passes.footprints import Footprint
from graphreplay.passes.sites import Site, sites_in
from graphreplay.runtime.trials import TrialRunner
from graphreplay.tuning import TUNING

_PROOF_LAUNCHES = 2
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_addmm_activation"}
_CANARY, _SLICE_GRAIN = 0xA5, 1 << 16


def obstacle(footprints: Sequence[Footprint], noun: str) -> str | None:
    """Why no trial is needed. The noun says what the footprints are of."""
    if "rewiring" not in TUNING.passes:
        return "switched off"
    is_chain = dependencies.is_chain(dependencies.predecessors(footprints))
    return nodes.edge_data_fault() or (f"no two of its {noun} are independent" if is_chain else None)


def _last_written(contents: bytearray) -> int:
    """Where the last grain with more than canaries starts. `rstrip` would take 0.1 s for a workspace."""
    grains, untouched = range(0, len(contents), _SLICE_GRAIN), bytes([_CANARY]) * _SLICE_GRAIN
    return next((at for at in reversed(grains) if not untouched.startswith(contents[at : at + _SLICE_GRAIN])), 0)


@dataclasses.dataclass
class Rewiring:
    new_clone: Callable[[], GraphClone]
    chain: GraphClone
    footprints: Sequence[Footprint]
    workspaces: Sequence[Span]
    trials: TrialRunner
    _moves: list[tuple[Site, int]] = dataclasses.field(default_factory=list)  # into slices of a workspace

    def best(self, reference: list[Any] | None) -> tuple[GraphClone, str] | str:
        """The fastest rewired graph with a note, or why the chain stays. With no `reference`, its results vary."""
        trials, captured = self.trials, self.chain.edges()
        footprints = self.footprints = [dataclasses.replace(x, writes=list(x.writes)) for x in self.footprints]
        if not dependencies.matches_nodes(footprints, len(self.chain.nodes), captured):
            return "its nodes could not be matched with its ops"
        self._account_for_workspaces(can_slice=reference is not None)
        required, costs = dependencies.predecessors(footprints), [len(each.nodes) for each in footprints]
        urgent = [node for index in dependencies.critical_path(required, costs) for node in footprints[index].nodes]
        candidates = {}
        # Short trials could hardly tell them apart, and each costs a clone and its instantiation.
        for branches, prioritized in TUNING.rewiring_candidates[: 1 if trials.is_short else None]:
            order = required if branches is None else dependencies.limited_to(branches, required, costs)
            note = f", {branches} branches at most" * (branches is not None) + ", critical path first" * prioritized
            candidates[self._rewired_clone(order, captured, urgent if prioritized else ())] = note
        trials.load()
        launches = [functools.partial(each.launch, trials.stream) for each in (self.chain, *candidates)]
        chain_seconds, *seconds = trials.seconds(launches)
        best = list(candidates)[seconds.index(min(seconds))]
        if min(seconds) > TUNING.rewiring_margin * chain_seconds:
            return "the chain was as fast"
        for _ in range(_PROOF_LAUNCHES if reference is not None else 0):
            if not trials.have_bits(trials.outcome(best.launch), reference or ()):
                return "its results differed in a trial"
        sliced = ", a workspace per branch" if self._moves else ""
        return best, f"{chain_seconds / min(seconds):.2f}x in a trial{candidates[best]}{sliced}"

    def _rewired_clone(
        self, before: Predecessors, captured: set[dependencies.Edge], urgent: Sequence[int]
    ) -> GraphClone:
        clone = self.new_clone()
        clone.set_edges(dependencies.edges_for(self.footprints, before, captured))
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
        callers = [footprint for footprint in self.footprints if footprint.understood and footprint.calls_library]
        for footprint in callers:
            footprint.understood = all(self.chain.words(node) is not None for node in footprint.nodes)
        for workspace in self.workspaces:
            users = [(each, sites) for each in callers if (sites := sites_in(each.nodes, self.chain.words, workspace))]
            sliceable = can_slice and len(users) > 1 and all(each.name in _MATRIX_PRODUCTS for each, _ in users)
            whole = workspace[1] - workspace[0]
            size = self._used_bytes(workspace, users) if sliceable else whole
            for turn, (footprint, sites) in enumerate(users):
                start = workspace[0] + turn % (whole // size) * size
                footprint.writes.append((start, start + size))
                if start != workspace[0]:
                    self._moves += [(site, start) for site in sites]

    def _used_bytes(self, workspace: Span, users: list[tuple[Footprint, list[Site]]]) -> int:
        """How much of it matrix products use follows from their shapes, so one launch shows it."""
        trials, (start, end) = self.trials, workspace
        device_memory.fill(start, _CANARY, end - start, trials.stream)
        trials.outcome(self.chain.launch)
        streams.synchronize(trials.stream)
        written = _last_written(device_memory.read(start, end - start))
        used = max(written, *(site.offset for _, sites in users for site in sites))
        return min((used // _SLICE_GRAIN + 2) * _SLICE_GRAIN, end - start)
