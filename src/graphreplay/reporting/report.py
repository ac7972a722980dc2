"""The public `Report`: a function's summary as text, a dict or HTML."""

import copy
import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphreplay.errors import InputError
from graphreplay.reporting.page.document import page_of
from graphreplay.reporting.page.notebook import fragment_of
from graphreplay.reporting.summary import FunctionSummary


@dataclass(frozen=True)
class Report(FunctionSummary):
    """A graphed function's record so far. The capturing call counts as a replay."""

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
        sum(each.partial_calls for each in reports),
        dict(sum((Counter(each.parts) for each in reports), Counter())),
        list(dict.fromkeys(text for each in reports for text in each.buckets)),
    )
