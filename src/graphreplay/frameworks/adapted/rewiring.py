"""Letting independent kernels overlap, where the library says what each one writes."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence

from graphreplay import passes
from graphreplay.driver import memory, nodes, streams
from graphreplay.frameworks.adapted.backups import Backups
from graphreplay.graph.arrays import Layout, span_of
from graphreplay.graph.clone import GraphClone
from graphreplay.ir.spans import Span
from graphreplay.passes import dependencies, edges
from graphreplay.passes.trace import Unit

LANES = (None, 4)  # how many branches each candidate lets run at once
MARGIN = 0.98
_MOST_BYTES, _LONGEST_SECONDS = 64 << 20, 0.01
_ROUNDS, _LAUNCHES = 3, 8


class TrialRunner:
    """Launches on the call's own inputs. The `written` outside arrays are put back."""

    def __init__(self, load: Callable[[], None], effects: list[Span], written: list[Layout], stream: int) -> None:
        self._load, self._written, self._stream = load, written, stream
        self._effects = [span for span in (*effects, *map(span_of, written)) if span[0] < span[1]]
        self._backups = Backups()
        self.size = sum(end - start for start, end in self._effects)

    def __enter__(self) -> None:
        streams.synchronize(self._stream)
        self._backups.save(self._written)

    def __exit__(self, *error: object) -> None:
        self._reset()

    def _reset(self) -> None:
        streams.synchronize(self._stream)
        self._backups.restore()

    def outcome(self, clone: GraphClone, temporaries: Sequence[Span]) -> list[bytearray]:
        """The temporaries are cleared, or a kernel that started too soon would find the right values there."""
        self._reset()
        for start, end in temporaries:
            memory.clear(start, end - start, self._stream)
        self._load()
        clone.launch(self._stream)
        streams.synchronize(self._stream)
        return [memory.read(start, end - start) for start, end in self._effects]

    def seconds(self, clone: GraphClone, launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            self._load()
            clone.launch(self._stream)
        streams.synchronize(self._stream)
        return (time.perf_counter() - start) / launches


def obstacle(units: Sequence[Unit], trial: TrialRunner) -> str | None:
    if (unknown := next((each for each in units if not each.understood), None)) is not None:
        return f"launched as captured: nothing says what the kernel {unknown.name[:40]} writes"
    if "rewiring" not in passes.ENABLED:
        return "not rewired: switched off"
    if (fault := nodes.edge_data_fault()) is not None:
        return f"not rewired: {fault}"
    if trial.size > _MOST_BYTES:
        return "launched as captured: its arrays are too large for launches to matter"
    if dependencies.is_chain(dependencies.predecessors(units)):
        return "not rewired: no two of its kernels are independent"
    return None


def rewired(
    graph: int, units: Sequence[Unit], trial: TrialRunner, temporaries: Sequence[Span]
) -> tuple[GraphClone | None, str]:
    """The fastest draft, which the caller closes, and a note for the report."""
    with contextlib.ExitStack() as exits:
        drafts: list[GraphClone] = []
        exits.callback(_close_all, drafts)
        drafts.append(chain := GraphClone(graph))
        captured, required = chain.edges(), dependencies.predecessors(units)
        if not edges.follows_trace(units, len(chain.nodes), captured):
            return None, "not rewired: its nodes are not listed in the order they were made"
        for lanes in LANES:
            order = required if lanes is None else dependencies.limited_to(lanes, required, [1] * len(units))
            drafts.append(GraphClone(graph))
            drafts[-1].set_edges(edges.rewired(units, order, captured))
        for clone in drafts:
            clone.instantiate()
        with trial:
            reference = trial.outcome(chain, temporaries)
            if trial.seconds(chain, 1) > _LONGEST_SECONDS:
                return None, "launched as captured: its kernels run too long for launches to matter"
            seconds = [math.inf] * len(drafts)
            for index, clone in [*enumerate(drafts)] * _ROUNDS:
                seconds[index] = min(seconds[index], trial.seconds(clone, _LAUNCHES))
            best = min(range(1, len(drafts)), key=seconds.__getitem__)
            if seconds[best] > MARGIN * seconds[0]:
                return None, "not rewired: the chain was as fast"
            if trial.outcome(drafts[best], temporaries) != reference:
                return None, "not rewired: its results differed in a trial"
        return drafts.pop(best), f"rewired: {seconds[0] / seconds[best]:.2f}x in a trial"


def _close_all(drafts: Sequence[GraphClone]) -> None:
    for clone in drafts:
        clone.close()
