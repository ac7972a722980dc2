"""What a capture's ops returned, so that a plain call can go through them again without running them."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.tracing import Step

CALL = "an eager call"


class Made(NamedTuple):
    """A tensor on a storage that the call made. Storages are numbered as they are made."""

    number: int
    size: int
    layout: tuple[Any, ...]  # dtype, offset, shape, strides


class Given(NamedTuple):
    """One of the op's own tensors, which it may have resized."""

    position: int
    shape: torch.Size
    strides: tuple[int, ...]


class Line(NamedTuple):
    op: Any
    result: Any
    is_skipped: bool = True  # the others do no device work, and simply run


@dataclass
class Progress:
    """How far a diverged graph got, and copies of the storages that were alive there."""

    device: torch.device
    lines: list[Line]
    fingerprint: int
    caches_casts: bool
    values: dict[int, torch.Tensor]


def is_scripted(step: Step) -> bool:
    """Views differ between a capture and a plain call, and do no work."""
    return step.op.name == "lift_fresh" or not (step.op.is_view or step.op.changes_metadata)


class Script:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.lines: list[Line] = []
        self.fingerprint = 0
        self._numbers: dict[int, int] = {}
        self._count = 0
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, step: Step, result: Any) -> None:
        given = [] if step.op.name == "lift_fresh" else step.tensors
        older, results = set(map(private.storage_id, given)), tensors_in([result])
        only_aliases = bool(results) and not step.written and older.issuperset(map(private.storage_id, results))
        # A tensor on NumPy's memory must stay there.
        only_aliases |= step.op.name == "lift_fresh" and not result.untyped_storage().resizable()
        if only_aliases or all(each.device != self._device for each in (*given, *results)):
            self._append(Line(step.overload, None, is_skipped=False))
        else:
            self._append(Line(step.overload, self._template(result, given, older)))

    def add_cut(self, op: Any, result: Any) -> None:
        self._append(Line(op, self._template(result, [], set())))

    def _append(self, line: Line) -> None:
        self.lines.append(line)
        self.fingerprint = hash((self.fingerprint, line.op, self._count))

    def _template(self, value: Any, given: list[torch.Tensor], known: set[int]) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(self._template(each, given, known) for each in value)
        if not isinstance(value, torch.Tensor):
            return value
        for position, each in enumerate(given):
            if each is value:
                return Given(position, value.shape, value.stride())
        if value.device != self._device:
            return value.detach().clone()
        storage, identity = value.untyped_storage(), private.storage_id(value)
        if identity not in known:
            known.add(identity)
            self._count += 1
            self._numbers[identity], self._alive[self._count] = self._count, storage
        layout = value.dtype, value.storage_offset(), value.shape, value.stride()
        return Made(self._numbers[identity], storage.nbytes(), layout)

    def alive(self) -> Iterator[tuple[int, Any]]:
        """The numbered storages that the rest of the call could still use."""
        return self._alive.items()
