"""Seeing PyTorch read tensors on the host where no dispatch mode does."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.interception import Interceptor
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.tracer import belongs_to_torch, is_constructor

# These read sizes out of integer tensors with no op, from this argument on.
_SIZE_READERS = {"ctc_loss": 2} | dict.fromkeys(
    ("tensor_split", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"), 1
)
_CONVERSIONS = ("__index__", "__int__", "__float__", "__complex__", "__bool__")
_listeners: dict[int, Callable[[torch.Tensor], None]] = {}  # by thread
_lock = threading.Lock()


class HiddenReads:
    """Calls `on_host_read` with the tensor and with how it is read."""

    def __init__(self, on_host_read: Callable[..., None], interceptor: Interceptor) -> None:
        self._on_host_read, self._interceptor = on_host_read, interceptor
        self.in_literals = contextlib.ExitStack()

    def before(self, builtin: Any) -> None:
        if is_constructor(builtin):
            self._interceptor.intercept(builtin, self._construct)
        elif builtin.__name__ in _SIZE_READERS and belongs_to_torch(builtin):
            self._interceptor.intercept(builtin, self._read_sizes)

    def watch_literals(self) -> None:
        """Until `in_literals` is closed. For `x[:, [i, j]]` and `torch.LongTensor([i, j])`, which are no calls."""
        how = "a list of tensors, as an index or for a new tensor"
        self.in_literals.enter_context(_reported_conversions(functools.partial(self._on_host_read, how=how)))

    def watches_literals(self) -> bool:
        return threading.get_ident() in _listeners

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


def _reporting(convert: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    def conversion(tensor: torch.Tensor) -> Any:
        if (on_read := _listeners.get(threading.get_ident())) is not None and private.modes_are_bypassed():
            on_read(tensor)
        return convert(tensor)

    return conversion


@contextlib.contextmanager
def _reported_conversions(on_read: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """This wraps methods of `torch.Tensor` for the block, so it is only for calls that make such a literal."""
    with _lock:
        for name in () if _listeners else _CONVERSIONS:
            setattr(torch.Tensor, name, _reporting(getattr(torch.Tensor, name)))
        _listeners[threading.get_ident()] = on_read
    try:
        yield
    finally:
        with _lock:
            del _listeners[threading.get_ident()]
            for name in () if _listeners else _CONVERSIONS:
                delattr(torch.Tensor, name)
