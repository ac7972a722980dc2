"""A record of ops on fixed buffers, which plays without any of the function's Python."""

import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.arrays import is_dense
from graphreplay.frameworks.torch.extents import collapsed, span_of
from graphreplay.frameworks.torch.footprint import unit_of
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.tracing import Step, frozen
from graphreplay.ir.picture import Node, Picture, Source, source_here
from graphreplay.passes import dependencies
from graphreplay.passes.trace import Unit


class _Entry(NamedTuple):
    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    buffers: list[torch.Tensor | None]
    grad_mode: bool = False  # some ops leave out what only a backward pass needs


class Tape:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._units: list[Unit] = []
        self._sources: list[Source] = []
        self._before: dependencies.Predecessors | None = None
        self._random = random.Random(0)

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, step: Step, result: Any) -> None:
        given = set(map(private.storage_id, step.tensors))
        buffers = [
            collapsed(each) if is_dense(each) and private.storage_id(each) not in given else None
            for each in tensors_in([result])
        ]
        kwargs = {name: frozen(value) for name, value in step.kwargs.items()}
        entry = _Entry(step.overload, frozen(step.args), kwargs, buffers, torch.is_grad_enabled())
        self._append(entry, unit_of(step, result, range(0), "cpu"))

    def _append(self, entry: _Entry, unit: Unit) -> None:
        self._entries.append(entry)
        self._units.append(unit)
        self._sources.append(source_here())

    def add_literal(self, tensor: torch.Tensor) -> None:
        """The body may go on to change it in place, so each play starts from its first value."""
        if tensor.untyped_storage().resizable():
            entry = _Entry(torch.clone, [tensor.detach().clone()], {}, [tensor.detach()])
            self._append(entry, Unit("literal", range(0), [], [span_of(tensor)], understood=True))

    def add_barrier(self, call: Callable[[], object], name: str = "barrier") -> None:
        """For a collective, and for when memory moves, so that later addresses say nothing about earlier ones."""
        self._append(_Entry(call, [], {}, []), Unit(name, range(0)))

    def shuffle(self) -> None:
        """From now on, play in orders that a rewired graph could take."""
        self._before = dependencies.predecessors(self._units)

    def holdings(self) -> dict[int, int]:
        buffers = (each for entry in self._entries for each in entry.buffers if each is not None)
        return {private.storage_id(each): each.untyped_storage().nbytes() for each in buffers}

    def picture(self) -> Picture:
        before = self._before or [[index - 1][:index] for index in range(len(self))]
        parts = zip(self._units, self._sources, before, strict=True)
        return tuple(Node(unit.name, "", source, tuple(sorted(earlier))) for unit, source, earlier in parts)

    def to_dot(self) -> str:
        nodes = list(enumerate(self.picture()))
        lines = [f"  {index} [label={json.dumps(node.op)}];" for index, node in nodes]
        lines += [f"  {each} -> {index};" for index, node in nodes for each in node.after]
        return "\n".join(["digraph rehearsal {", *lines, "}", ""])

    def play(self, stream: int) -> None:
        order = range(len(self)) if self._before is None else dependencies.random_order(self._before, self._random)
        # The recorded ops are those below autograd and autocast.
        with torch.inference_mode(), torch.autocast("cpu", enabled=False), private.unobserved():
            for op, args, kwargs, buffers, grad_mode in map(self._entries.__getitem__, order):
                private.set_grad_enabled(grad_mode)
                for buffer, result in zip(buffers, tensors_in([op(*args, **kwargs)]), strict=False):
                    if buffer is not None:
                        buffer.copy_(result if result.shape == buffer.shape else collapsed(result))
