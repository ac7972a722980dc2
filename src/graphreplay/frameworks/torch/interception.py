"""Standing in for one call of a PyTorch function, which the profile hook has announced."""

import functools
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from graphreplay.backend import call_observed
from graphreplay.frameworks.torch import private

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # called in the place of the function


class _FunctionMode(TorchFunctionMode):
    def __init__(self, name: str, handle: Handler) -> None:
        self.name, self._handle = name, handle
        self.is_running = False  # then PyTorch has taken it off its stack

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_running = True
        try:
            return self._handle(function, args, kwargs or {})
        finally:
            self.is_running = False


private.never_compile(_FunctionMode.__torch_function__.__code__)


class Interceptor:
    def __init__(self) -> None:
        self._modes: list[_FunctionMode] = []  # innermost last

    def intercept(self, builtin: Any, handle: Handler) -> None:
        """For one call only, because PyTorch leaves its fast paths under a function mode."""
        if not self._modes or self._modes[-1].is_running:
            self._modes.append(_FunctionMode(builtin.__name__, handle).__enter__())  # type: ignore[no-untyped-call]

    def after(self, builtin: Any = None) -> None:
        mode = self._modes[-1] if self._modes else None
        if mode is not None and not mode.is_running and (builtin is None or builtin.__name__ == mode.name):
            self._modes.pop().__exit__(None, None, None)  # type: ignore[no-untyped-call]


def proceed(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """From a handler, for a function that can run the user's code, such as a hook for saved tensors."""
    # The profile hook does not announce what a partial calls, so it is not intercepted again.
    return call_observed(functools.partial(function, *args, **kwargs))
