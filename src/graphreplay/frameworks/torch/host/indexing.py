"""Indexing a tensor on the device with a changing whole number, as in `betas[step]` or `buffer[:, step] = x`.

The plain call makes a view there, and a graph can only make a copy. So neither may be written afterwards.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from graphreplay.frameworks.torch.host.numbers import Placeholders
from graphreplay.frameworks.torch.recorder import Recorder
from graphreplay.ir.program import Buffer
from graphreplay.runtime.host.recorder import HostRecorder, Origin, host_values_in
from graphreplay.runtime.host.stand_ins import Integer


class ChangingIndex(NamedTuple):
    view: torch.Tensor  # with the rest of the key applied
    axis: int
    number: torch.Tensor
    origins: frozenset[Origin]

    def get(self) -> torch.Tensor:
        return self.view.index_select(self.axis, self.number).squeeze(self.axis)

    def set(self, value: Any) -> None:
        row = torch.empty_like(self.view.select(self.axis, 0))
        row[...] = value
        self.view.index_copy_(self.axis, self.number, row.unsqueeze(self.axis))


class IndexedViews:
    """The copies that stand for such views. Their tensors are kept, since a call that resumes makes the views."""

    def __init__(self, host: HostRecorder, recorder: Recorder) -> None:
        self._host, self._recorder = host, recorder
        # By the buffers of both the tensor and the copy.
        self._bases: dict[Buffer | None, tuple[torch.Tensor, frozenset[Origin]]] = {}

    def add(self, tensor: torch.Tensor, copy: torch.Tensor, origins: frozenset[Origin]) -> None:
        self._bases |= dict.fromkeys(map(self._recorder.buffer_of, (tensor, copy)), (tensor, origins))

    def base_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._bases.get(self._recorder.find(tensor), (tensor, None))[0]

    def check_writes(self, tensors: Iterable[torch.Tensor]) -> None:
        for buffer in self._bases.keys() & map(self._recorder.find, tensors) if self._bases else ():
            self._host.give_up(self._bases[buffer][1], "it is the index of a view that is written, returned or stored")

    def check_unseen_writes(self) -> None:
        """For a call with code that may write to any tensor."""
        self.check_writes(tensor for tensor, _ in self._bases.values())

    def check_handed_out(self, tensor: torch.Tensor) -> None:
        if self._recorder.find(tensor) is not self._recorder.find(self.base_of(tensor)):
            self.check_writes([tensor])


def changing_index(
    host: HostRecorder, placeholders: Placeholders, tensor: torch.Tensor, key: Any
) -> ChangingIndex | None:
    """None unless the key has one such number with many values, and otherwise only whole numbers and plain slices."""
    parts = key if type(key) is tuple else (key,)
    numbers = [each for each in parts if type(each) is Integer]
    is_basic = all(type(each) in (int, slice, Integer) for each in parts) and len(host_values_in(parts)) == 1
    if not (is_basic and numbers) or (facts := host.facts[numbers[0]._position]).has_few_values:
        return None
    at = [type(each) for each in parts].index(Integer)
    view, axis = tensor[(*parts[:at], slice(None), *parts[at + 1 :])], sum(type(each) is slice for each in parts[:at])
    position = host.record(functools.partial(_within, view.shape[axis]), numbers)
    index = placeholders.operand(position, 0).on_device(torch.int64)
    return ChangingIndex(view, axis, index.view(1), facts.origins)


def _within(size: int, index: int) -> int:
    return range(size)[index]
