"""The `Arrays` interface for tensors."""

import functools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from graphreplay.backend import Arrays, Link, Words
from graphreplay.frameworks.torch import (
    blind_spots,
    compiled,
    fills,
    private,
    private_autograd,
    resizing,
    strides,
    tensor_words,
    unplanned_attention,
)
from graphreplay.frameworks.torch.tensors import collapsed, has_attributes, has_memory, is_dense, on_storage
from graphreplay.frameworks.torch.training.comparison import GradientComparison
from graphreplay.frameworks.torch.training.groups import ParameterGroup

_Tensor, _STRIDED = torch.Tensor, torch.strided
# Results are compared with eager calls, whose kernels may differ in the order of their sums.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float32: 1e-4, torch.complex64: 1e-4}
TF32_TOLERANCE = 4e-3
_OUTLIER = 8  # times the median
_MASKED = 9e3  # masks are filled with -1e4 or beyond
_OPAQUE = ("Event", "ScriptObject", "CUDAGraph")
# This code asks for gradients only to compute them.
_AUTOGRAD_FILES = tuple(os.path.join(torch.__path__[0], *name) for name in [("autograd",), ("utils", "checkpoint.py")])


def tolerance_of(dtypes: Iterable[torch.dtype]) -> float:
    return max((_TOLERANCES.get(each, 0.0) for each in dtypes), default=0.0)


def _usual_tolerance(tensor: torch.Tensor) -> float:
    return _TOLERANCES.get(tensor.dtype, 1e-9 if tensor.is_floating_point() or tensor.is_complex() else 0)


class TorchArrays(Arrays):
    array_types: tuple[type, ...] = (_Tensor,)
    constant_types = (torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)
    framework_modules: tuple[str, ...] = (
        *("torch._dynamo", "torch._inductor", "torch._functorch", "torch._ops", "torch._library", "torch._compile"),
        *("torch._guards", "torch._logging", "torch._subclasses", "torch.utils._config_module", "triton"),
        "torch.jit._builtins",
    )
    attribute_code = frozenset(method.__code__ for method in (torch.nn.Module.__getattr__, torch.nn.Module.__setattr__))
    inert_code = frozenset({torch.nn.Module.__init__.__code__, *private.VERSION_KEEPING_CODE})
    own_names = {private.MODULE_VERSION_CODE: {private.VERSION_NAME}}  # noqa: RUF012
    bookkeeping_classes = (RemovableHandle,)
    implied_attributes = private.HOOK_DETAILS
    state_types = (torch.nn.Module, ParameterGroup)
    internals: tuple[str, ...] = ("triton",)
    calls_back = ("triton.runtime.autotuner", "triton.runtime.jit")
    is_compiler = staticmethod(compiled.is_compiler)
    written_by_compiled = staticmethod(compiled.written_by)
    source_of = staticmethod(compiled.source_of)
    keep_uncompiled = staticmethod(private.never_compile)
    attributes_of = staticmethod(compiled.attributes_of)
    resized = staticmethod(resizing.resized)
    narrowed = staticmethod(resizing.narrowed)
    fills_of = staticmethod(fills.fills_of)
    blind_spots = staticmethod(blind_spots.blind_spots)
    without_plans = staticmethod(unplanned_attention.without_plans)
    constants_of = staticmethod(compiled.constants_of)

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        return private.tensor_matcher(arrays) if arrays else lambda: True

    @staticmethod
    def describe(array: Any) -> tuple[Any, ...] | None:
        # A copy would lose a subclass, attributes and lazy flags. Parameters are state by their nature.
        if type(array) is not _Tensor or array.layout is not _STRIDED or array.is_nested or array.is_quantized:
            return None
        if (array.__dict__ and has_attributes(array)) or array.is_conj() or array.is_neg():
            return None
        return array.shape, array.stride(), array.dtype, array.device, array.requires_grad

    def loosened(self, description: tuple[Any, ...]) -> tuple[Any, ...]:
        shape, steps, *rest = description
        return (shape, strides.loosened(shape, steps), *rest) if type(shape) is torch.Size else description

    def format(self, description: tuple[Any, ...]) -> dict[str, str]:
        shape, *rest = description
        names = ("shape", "strides", "dtype", "device", "requires_grad")
        return {
            name: str(value).removeprefix("torch.") for name, value in zip(names, (tuple(shape), *rest), strict=True)
        }

    def placement(self, array: Any) -> tuple[Any, ...]:
        with private.unobserved():
            if not has_memory(array):
                return ()
            storage = array.untyped_storage()
            return (
                *(storage, array.dtype, array.storage_offset(), array.shape, array.stride()),
                *(array.requires_grad, storage.data_ptr()),
            )

    def put_back(self, array: Any, placement: tuple[Any, ...]) -> None:
        if placement:
            array.data = on_storage(*placement[:5])
            if array.is_leaf:
                array.requires_grad = placement[5]

    def words(self, array: Any) -> Words | None:
        with private.unobserved():
            return tensor_words.words_of(array) if is_dense(array) else None

    def linked(self, array: Any) -> list[Link]:
        def link(name: str, *triggers: str) -> Link:
            return Link(name, triggers, True, functools.partial(tensor_words.attribute_words, array, name))

        version, backward = private.VERSION_NAME, private_autograd.BACKWARD_TRIGGER
        with private.unobserved():
            links = [] if array.is_inference() else [Link(version, (version,), False, lambda: None)]
            if array.is_leaf and array.requires_grad:
                hooks = [link(name, backward, RemovableHandle.__name__) for name in private_autograd.GRADIENT_HOOKS]
                return [*links, link("grad", "grad", backward), *hooks]
            return [*links, link("grad", "grad")] if array.is_leaf else links

    def not_copied(self, array: Any, code: CodeType | None = None) -> set[str]:
        file = "" if code is None else code.co_filename
        if file.startswith(_AUTOGRAD_FILES):
            return set()
        has_gradient = (array.requires_grad or array.grad is not None) if array.is_leaf else array.retains_grad
        # PyTorch asks for a tensor's history only to hang hooks on it, or to detach a gradient.
        has_history = array.requires_grad and not file.startswith(torch.__path__[0] + os.sep)
        return {private.VERSION_NAME, "_base", *["grad"] * has_gradient, *["grad_fn", "is_leaf"] * has_history}

    def understands(self, value: object) -> bool:
        cls = type(value)
        if private.is_counter(value) or private.is_timing_event(value):
            return True
        return str(cls.__module__).partition(".")[0] == "torch" and cls.__name__ not in _OPAQUE

    def write_count(self, array: Any) -> int:
        return private.version_of(array)

    def copy(self, array: Any) -> Any:
        return array.detach().clone()

    def alias(self, array: Any) -> Any:
        return array.detach().requires_grad_(array.requires_grad)

    def shares_memory(self, array: Any, others: Sequence[Any]) -> bool:
        return bool(array.numel()) and private.storage_id(array) in map(private.storage_id, filter(has_memory, others))

    def probe(self, arrays: Sequence[Any]) -> Callable[[], tuple[list[bool], bool]]:
        tracked, reached = [each for each in arrays if each.requires_grad], []  # type: ignore[var-annotated]
        handles = [each.register_hook(reached.append) for each in tracked]

        def state() -> tuple[list[int], list[tuple[int, bool]]]:
            hooks = [(len(private_autograd.gradient_hooks(each)), each.retains_grad) for each in tracked]
            return [sys.getrefcount(each) + private.storage_holders(each) for each in arrays], hooks

        before = state()

        def finish() -> tuple[list[bool], bool]:
            holders, hooks = state()
            for handle in handles:
                handle.remove()
            return list(map(operator.gt, holders, before[0])), bool(reached) or hooks != before[1]

        return finish

    def before_writes(self, padded: Any, sizes: Mapping[int, int]) -> Any:
        return self.narrowed(padded.detach(), sizes).clone()

    def write(self, array: Any, values: Any, before: Any) -> None:
        if before is None or values.requires_grad:
            array.copy_(values)
        else:
            new, old = (each.reshape(-1).contiguous().view(torch.uint8) for each in (values, before))
            torch.where((new != old).view(*array.shape, array.itemsize).any(-1), values, array, out=array)

    def write_uncounted(self, array: Any, values: Any, before: Any) -> None:
        # An expanded tensor cannot be written. If its padded copy is, the padding check finds the difference.
        if collapsed(array).shape == array.shape:
            with torch.inference_mode(array.is_inference()):
                self.write(array.data, values.detach(), before)

    def scale_of(self, array: Any) -> float:
        if not (is_dense(array) and array.numel()):
            return 0.0
        sizes = (array if array.is_complex() else array.double()).detach().abs().nan_to_num(_MASKED, _MASKED)
        unmasked = sizes[sizes < _MASKED]
        sizes = unmasked if unmasked.numel() else sizes
        typical, largest = float(sizes.median()), float(sizes.max())
        return min(largest, _OUTLIER * typical or largest)

    def gradient_comparison(self, state: Sequence[Any], given: Sequence[Any]) -> Any:
        state, given = ([a for a in each if isinstance(a, _Tensor) and a.requires_grad] for each in (state, given))
        return GradientComparison(state, given) if state or given else None

    def scaled_difference(self, got: Any, want: Any, tolerance: float, least_scale: float = 0) -> str | None:
        share = _usual_tolerance(want)
        share = share and max(share, tolerance)
        if not (share and want.numel()):
            return self.difference(got, want, 0, 0)
        return self.difference(got, want, share, share * max(self.scale_of(want), least_scale))

    def difference(self, got: Any, want: Any, rtol: float | None, atol: float | None) -> str | None:
        usual = _usual_tolerance(want)
        rtol, atol = usual if rtol is None else rtol, usual if atol is None else atol
        try:
            torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            return " ".join(str(error).split())
        return None
