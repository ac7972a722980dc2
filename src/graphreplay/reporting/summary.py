"""The data in a report, and its form as text."""

import dataclasses
from dataclasses import dataclass

from graphreplay.ir.picture import Picture
from graphreplay.reasons import Reason
from graphreplay.reporting.text import code_at, printable


@dataclass(frozen=True)
class GraphSummary:
    """One live graph. `cause` says how its call differed from the nearest earlier graph's."""

    number: int
    signature: str
    cause: str
    nodes: int
    replays: int
    passes: list[str]
    backward_replays: int = 0
    _picture: Picture = dataclasses.field(default=(), repr=False, compare=False)
    _backward_picture: Picture = dataclasses.field(default=(), repr=False, compare=False)


@dataclass(frozen=True)
class FunctionSummary:
    name: str
    backend: str
    captures: int
    replays: int
    eager_calls: int
    reasons: list[Reason]
    graphs: list[GraphSummary]
    bytes_held: int = 0
    partial_calls: int = 0  # of the `eager_calls`
    parts: dict[str, int] = dataclasses.field(default_factory=dict)  # the replays of each, by its name
    buckets: list[str] = dataclasses.field(default_factory=list)  # what "auto" has come to, as Python

    def __str__(self) -> str:
        lines = [
            f"{self.name}() on {self.backend}: "
            f"{self.captures} captured, {self.replays} replayed, {self.eager_calls} run plainly"
        ]
        if self.partial_calls:
            lines[0] += f" ({self.partial_calls} with parts replayed)"
        if self.graphs or self.parts:
            lines[0] += f"; {self.bytes_held / 2**20:,.1f} MiB held"
        lines.extend(f"  buckets={each}" for each in self.buckets)
        for graph in self.graphs:
            lines.append(f"  graph {graph.number}: {graph.signature}; {graph.nodes} nodes, {graph.replays} replays")
            if graph.backward_replays:
                lines[-1] += f", {graph.backward_replays} of its backward pass"
            if graph.cause:
                lines.append(f"    captured because {graph.cause}")
            lines.extend(f"    {note}" for note in graph.passes)
        lines.extend(f"  part {name}: {replays} replays" for name, replays in self.parts.items())
        for reason in self.reasons:
            lines.append(f"  {reason.file}:{reason.line}: {reason.message}.")
            if code := code_at(reason.file, reason.line):
                lines.append(f"    > {code}")
            lines.append(f"    fix: {reason.fix}")
        return "\n".join(map(printable, lines))
