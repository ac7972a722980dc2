"""Lets a thread's router stand in for the modules that the thread calls, without changing any module.

Each call of a module first asks for the attribute that `Module.compile` sets, whose default on `nn.Module` is None.
A descriptor takes the place of that default. It too gives None, except to that one question on a thread with a router.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from graphreplay.frameworks.routing import current
from graphreplay.frameworks.torch import private, private_autograd

# Python 3.13 stops caching a class's attributes, for good, once the class has changed 1,000 times.
_MOST_REMOVALS = 100
# A profile hook does not see a C function that `partial` calls.
_caller = functools.partial(sys._getframe, 1)


class _Default:
    def __init__(self) -> None:
        self.users: set[int] = set()
        self.removals = 0

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Callable[..., Any] | None:
        if is_dynamo_compiling() or (router := current.router) is None:
            return None
        # The compiler's guards read the attribute too.
        if private.compiler_callback() is not None or _caller().f_code is not private.MODULE_CALL_CODE:
            return None
        return router.route(module)


private.leave_frame_uncompiled(_Default.__get__.__code__)
_DEFAULT = _Default()


class TorchModuleCalls:
    def __init__(self) -> None:
        _DEFAULT.users.add(id(self))
        if vars(nn.Module)[private.COMPILED_CALL] is None:
            setattr(nn.Module, private.COMPILED_CALL, _DEFAULT)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # This module's globals may be gone.
            return
        _DEFAULT.users.discard(id(self))
        if _DEFAULT.users or _DEFAULT.removals >= _MOST_REMOVALS:
            return
        if vars(nn.Module)[private.COMPILED_CALL] is _DEFAULT:
            _DEFAULT.removals += 1
            setattr(nn.Module, private.COMPILED_CALL, None)

    @staticmethod
    def call_of(module: nn.Module) -> Callable[..., Any] | None:
        if _is_single_layer(module) or private.FSDP_MARK in vars(module):
            return None
        # A checkpoint must save the same tensors when it recomputes, which may be after the call or on another thread.
        if private_autograd.saved_tensor_hooks() or private_autograd.is_in_backward():
            return None
        return private.own_call_of(module)

    @staticmethod
    def names(modules: Iterable[nn.Module]) -> dict[int, str]:
        names: dict[int, str] = {}
        taken: dict[str, int] = {}
        for root in modules:
            if id(root) not in names and isinstance(root, nn.Module):
                name = type(root).__name__
                count = taken[name] = taken.get(name, 0) + 1
                for path, module in root.named_modules(prefix=name if count == 1 else f"{name}#{count}"):
                    names.setdefault(id(module), path)
        return names


def _is_single_layer(module: nn.Module) -> bool:
    """PyTorch's own layers launch a kernel or two, which a graph would not make quicker."""
    is_stock = str(type(module).__module__).startswith("torch.nn.")
    return is_stock and not private.submodules_of(module) and not isinstance(module, nn.RNNBase)
