"""The entry points into each framework. Its code is imported only once the user has imported the framework."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from graphreplay.backend import Brancher
from graphreplay.errors import InputError
from graphreplay.frameworks.adapted.numbers import NumberPlacer
from graphreplay.frameworks.routing import ModuleCalls
from graphreplay.graph import adapters, current_streams, framework

T = TypeVar("T")


def _torch_framework() -> framework.Framework | None:
    if sys.modules.get("torch") is None:
        return None
    from graphreplay.frameworks.torch.cuda.framework import find_framework

    return find_framework()


def _cupy_adapter() -> adapters.Adapter:
    from graphreplay.frameworks.cupy import CupyAdapter

    return CupyAdapter()


def _numba_adapter() -> adapters.Adapter:
    from graphreplay.frameworks.numba import NumbaAdapter

    return NumbaAdapter()


framework.finders.append(_torch_framework)
adapters.awaited.update({"cupy": _cupy_adapter, "numba.cuda": _numba_adapter})


def is_being_compiled() -> bool:
    """True only in the eyes of torch.compile, while it traces the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def is_symbolic(values: Sequence[Any]) -> bool:
    """Whether torch.fx is tracing a call with these arguments."""
    fx = sys.modules.get("torch.fx")
    return fx is not None and any(issubclass(type(each), fx.Proxy) for each in values)


def wrap_module(target: Any, wrap_forward: Any) -> Any:
    """A proxy for `target` whose forward pass is wrapped, or None if it is no framework's module."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(target, torch.nn.Module):
        return None
    from graphreplay.frameworks.torch import module

    return module.wrap(target, wrap_forward) if module.calls_forward(target) else None


def generate_of(proxy: Any) -> Any:
    """The wrapper of its module's `generate`, if this is a proxy that has one."""
    module = sys.modules.get("graphreplay.frameworks.torch.module")
    return None if module is None else module.generate_of(proxy)


def module_calls() -> ModuleCalls | None:
    if sys.modules.get("torch") is None:
        return None
    from graphreplay.frameworks.torch.module_calls import TorchModuleCalls

    return TorchModuleCalls()


def capturable(optimizer: T) -> T:
    """Make an optimizer from `torch.optim` replayable, in place, and return it. LBFGS and SparseAdam raise InputError.

    Its step counts, learning rates and momentum move to the device, so that new values need no new graph. They are
    still read and assigned as floats in `param_groups`, and `state_dict()` is that of the stock optimizer.
    """
    if sys.modules.get("torch") is None:
        raise InputError(f"capturable takes a PyTorch optimizer, not a {type(optimizer).__name__}.")
    from graphreplay.frameworks.torch.training import optimizers

    optimizers.capturable(optimizer)
    return optimizer


def takes_weak_references(cls: type) -> bool:
    """In PyTorch 2.11, a weak reference to a CUDA event or stream is not cleared, and goes on to read freed memory."""
    torch = sys.modules.get("torch")
    return bool(cls.__weakrefoffset__) and not (torch is not None and issubclass(cls, torch.Event | torch.Stream))


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_adapted(value: Any) -> bool:
    return bool(adapters.present()) and adapters.adapter_of(value) is not None


def dense_copy(array: Any) -> Any:
    from graphreplay.frameworks.torch import resizing

    return resizing.dense_copy(array)


def is_whole_number(value: Any) -> bool:
    if is_array(value):
        return not (value.is_floating_point() or value.is_complex())
    return hasattr(type(value), "__index__")


def as_arrays(numbers: dict[str, Any], others: Sequence[Any], placer: NumberPlacer, backend: str) -> dict[str, Any]:
    """0-d arrays beside the `others`. With no framework, the numbers stay as they are."""
    has_torch = sys.modules.get("torch") is not None
    if adapters.present() and (made := placer(numbers, others, has_torch)) is not None:
        return made
    if not has_torch:
        return numbers
    from graphreplay.frameworks.torch import resizing

    return resizing.as_tensors(numbers, others, backend)


def is_capturing() -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    return current_streams.this_thread.capture_stream is not None and current_streams.is_capturing()


def manual_brancher(choice: Any) -> Brancher | None:
    """If this array is on a GPU whose stream is being captured."""
    if not (is_array(choice) and choice.is_cuda and is_capturing()):
        return None
    from graphreplay.frameworks.torch.cuda.conditional_bodies import ManualBrancher

    return ManualBrancher(choice.device)
