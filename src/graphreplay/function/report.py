"""What happened to a graphed function's calls."""

import copy
import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphreplay.errors import InputError
from graphreplay.function.page.document import page_of
from graphreplay.function.page.notebook import fragment_of
from graphreplay.function.page.words import code_at, printable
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

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page, with a picture of each graph. Returns its text, and writes it to `path` if given."""
        if not isinstance(path, str | os.PathLike | None):
            raise InputError(f"to_html() got {path!r} for its path. Pass a str or a Path, or nothing for the text.")
        page = page_of(self)
        if path is not None:
            try:
                Path(os.path.expanduser(os.fsdecode(path))).write_bytes(page.encode())
            except (OSError, ValueError) as error:
                raise InputError(
                    f"to_html() cannot write {os.fspath(path)!r}: {getattr(error, 'strerror', error)}. "
                    "Name a file in a folder that exists and that you can write to."
                ) from error
        return page

    def _repr_html_(self) -> str:
        return fragment_of(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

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
        for reason in self.reasons:
            lines.append(f"  {reason.file}:{reason.line}: {reason.message}.")
            if code := code_at(reason.file, reason.line):
                lines.append(f"    > {code}")
            lines.append(f"    fix: {reason.fix}")
        return "\n".join(map(printable, lines))


def combined(reports: Sequence[Report]) -> Report:
    """One report for a method's instances, under the name of the first."""
    used = [each for each in reports if each.replays or each.eager_calls] or reports
    reasons = {(reason.kind, reason.file, reason.line): reason for each in reports for reason in each.reasons}
    graphs = [graph for each in reports for graph in each.graphs]
    return Report(
        reports[0].name,
        used[-1].backend,
        sum(each.captures for each in reports),
        sum(each.replays for each in reports),
        sum(each.eager_calls for each in reports),
        list(reasons.values()),
        [dataclasses.replace(graph, number=number) for number, graph in enumerate(graphs, 1)],
        sum(each.bytes_held for each in reports),
    )
