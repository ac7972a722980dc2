"""What happened to a graphed function's calls."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

from graphreplay.picture import Picture
from graphreplay.reasons import Reason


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
class Report:
    """A graphed function's record so far. The capturing call counts as a replay."""

    name: str
    backend: str
    captures: int
    replays: int
    eager_calls: int
    reasons: list[Reason]
    graphs: list[GraphSummary]
    bytes_held: int = 0

    def to_dict(self) -> dict[str, Any]:
        plain = dataclasses.replace(self, graphs=[])
        graphs = [{name: value for name, value in vars(each).items() if name[0] != "_"} for each in self.graphs]
        return dataclasses.asdict(plain) | {"graphs": copy.deepcopy(graphs)}

    def __str__(self) -> str:
        lines = [
            f"{self.name}() on {self.backend}: "
            f"{self.captures} captured, {self.replays} replayed, {self.eager_calls} run plainly"
        ]
        if self.graphs:
            lines[0] += f"; {self.bytes_held / 2**20:,.1f} MiB held"
        for graph in self.graphs:
            lines.append(f"  graph {graph.number}: {graph.signature}; {graph.nodes} nodes, {graph.replays} replays")
            if graph.backward_replays:
                lines[-1] += f", {graph.backward_replays} of its backward pass"
            if graph.cause:
                lines.append(f"    captured because {graph.cause}")
            lines.extend(f"    {note}" for note in graph.passes)
        lines.extend(f"  {reason}" for reason in self.reasons)
        return "\n".join(lines)
