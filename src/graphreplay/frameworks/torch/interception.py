"""Seeing the arguments of C functions that read tensors on the host, out of a dispatch mode's sight."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.tracer import belongs_to_torch, is_constructor

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # called in the place of the function

# These read sizes out of integer tensors with no op, from this argument on.
_SIZE_READERS = {"ctc_loss": 2} | dict.fromkeys(
    ("tensor_split", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"), 1
)


class _Mode(TorchFunctionMode):
    def __init__(self, name: str, handle: Handler) -> None:
        self.name, self._handle = name, handle

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(function, args, kwargs or {})


private.never_compile(_Mode.__torch_function__.__code__)


class Interceptor:
    """PyTorch leaves its fast paths under a function mode, so each one lasts for one call of one C function."""

    def __init__(self, on_host_read: Callable[[torch.Tensor, str], None]) -> None:
        self._on_host_read = on_host_read
        self._mode: _Mode | None = None

    def before(self, builtin: Any) -> None:
        if is_constructor(builtin):
            self.intercept(builtin, self._construct)
        elif builtin.__name__ in _SIZE_READERS and belongs_to_torch(builtin):
            self.intercept(builtin, self._read_sizes)

    def intercept(self, builtin: Any, handle: Handler) -> None:
        if self._mode is None:
            self._mode = _Mode(builtin.__name__, handle).__enter__()  # type: ignore[no-untyped-call]

    def after(self, builtin: Any = None) -> None:
        if self._mode is not None and (builtin is None or builtin.__name__ == self._mode.name):
            mode, self._mode = self._mode, None
            mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _construct(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As in `torch.tensor([x[0], x[1]])`."""
        for tensor in tensors_in(value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple)):
            self._on_host_read(tensor, f"{function.__name__}() on a list of tensors")
        return function(*args, **kwargs)

    def _read_sizes(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in((*args[_SIZE_READERS[function.__name__] :], *kwargs.values())):
            if tensor.dtype in (torch.int32, torch.int64):
                self._on_host_read(tensor, f"{function.__name__}()")
        return function(*args, **kwargs)
