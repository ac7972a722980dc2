"""Calls of PyTorch's functions that are given a stand-in."""

from collections.abc import Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_autograd
from graphreplay.frameworks.torch.flow.break_recorder import BreakRecorder
from graphreplay.frameworks.torch.host import numbers
from graphreplay.frameworks.torch.host.cpu import CpuTensors
from graphreplay.frameworks.torch.host.indexing import IndexedViews, changing_index
from graphreplay.frameworks.torch.host.reads import PLAIN_TYPES
from graphreplay.frameworks.torch.interception import proceed
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.target import CaptureParts
from graphreplay.frameworks.torch.tensors import is_dense
from graphreplay.ir.source import site_here
from graphreplay.runtime.host.recorder import HostValue, examples, fixed, host_values_in
from graphreplay.runtime.host.stand_ins import AS_INDEX, Integer, Real

IN_AN_OP = "it is given to {}, which takes no changing number"
CONSTRUCTORS = (
    *(torch.tensor, torch.as_tensor, torch.asarray, torch.from_numpy, torch.Tensor),
    *(torch.FloatTensor, torch.DoubleTensor, torch.LongTensor, torch.IntTensor, torch.BoolTensor),
)


class Functions:
    def __init__(
        self,
        parts: CaptureParts,
        cpu: CpuTensors,
        placeholders: numbers.Placeholders,
        views: IndexedViews,
        breaks: BreakRecorder,
        ops_run: list[Any],
    ) -> None:
        self._parts, self._host, self._recorder = parts, parts.request.host, parts.recorder
        self._cpu, self._placeholders, self._views = cpu, placeholders, views
        self._breaks, self._ops_run = breaks, ops_run
        # Of the one that is running: the placeholders that no op has shown yet, and the data for its new tensor.
        self.unmet: set[float] = set()
        self.data: list[Any] = []

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, how = numbers.name_of(function), IN_AN_OP.format(getattr(function, "__name__", function))
        if any(function is each for each in CONSTRUCTORS) and args and not host_values_in([args[1:], kwargs]):
            return self._construct(function, args, kwargs)
        arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        tensors = tensors_in(each for each in arguments.values() if not issubclass(type(each), HostValue))
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        found: dict[int | str, Any] = {}
        # A transform hides which tensors need gradients, and computes other numbers from the given one.
        is_transformed = private.in_function_transform() or private_autograd.in_forward_mode()
        if all(type(each) in PLAIN_TYPES and is_dense(each) for each in tensors) and not is_transformed:
            if name == "setitem" and self._cpu.is_on_device(args[0]):
                return self._assign(function, not needs_gradient, *args)
            if name == "getitem" and not needs_gradient and (result := self._element(*args)) is not None:
                return result
            if not (needs_gradient and self._parts.hints.keeps_history and numbers.keeps_number(name, arguments)):
                found = self._placeholders.given_to(name, arguments, needs_gradient)
            elif not kwargs and (result := self._scaled(function, name, args)) is not None:
                return result
        arguments = fixed({key: each for key, each in arguments.items() if key not in found}, how) | found
        self.unmet.update(found.values())
        result = proceed(function, *(arguments[i] for i in range(len(args))), **{key: arguments[key] for key in kwargs})
        if self.unmet:  # PyTorch has used a placeholder where no op shows it.
            self._host.give_up(self._host.origins, how)
        return result

    def _unlike_plain(self, what: str, values: Any) -> None:
        origins = self._host.origins_of(each._position for each in host_values_in(values))
        self._breaks.note_unlike_plain(what, origins)
        self._ops_run.append((site_here(), None))

    def _scaled(self, function: Any, name: str, args: Sequence[Any]) -> torch.Tensor | None:
        if function.__name__.startswith("__i") or function.__name__ == f"{name}_":
            return None
        if not all(self._cpu.is_on_device(each) for each in args if not issubclass(type(each), HostValue)):
            return None
        if (result := self._placeholders.scaled(name, args)) is not None:
            self._unlike_plain("scaled a result that needs a gradient by a changing number", list(args))
        return result

    def _assign(self, function: Any, may_change_index: bool, tensor: torch.Tensor, key: Any, value: Any) -> None:
        self._unlike_plain("assigned to a tensor with a changing number", [key, value])
        if type(value) in (Real, Integer):
            value = self._placeholders.operand(value._position, value._example).on_device(tensor.dtype)
        if may_change_index and (index := changing_index(self._host, self._placeholders, tensor, key)) is not None:
            index.set(fixed(value))
        else:
            proceed(function, tensor, fixed(key, AS_INDEX), fixed(value))

    def _element(self, tensor: torch.Tensor, key: Any) -> torch.Tensor | None:
        if not self._cpu.is_on_device(tensor):
            return self._cpu.element(tensor, key) if type(key) is Integer and tensor.dim() else None
        with self._recorder.substituting():
            index = changing_index(self._host, self._placeholders, tensor, key)
            if index is None or not index.view.select(index.axis, 0).is_contiguous():
                return None
            result = index.get()
        self._views.add(tensor, result, index.origins)
        return result

    def _construct(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.data.append(args[0])
        try:
            result = function(examples(args[0]), *args[1:], **kwargs)
        finally:
            unused, self.data = self.data, []
        # As in `torch.Tensor(size)`.
        fixed(unused, IN_AN_OP.format(function.__name__))
        return result
