"""Seeing PyTorch read the tensors in a Python list as it makes a literal of it, which it hides from dispatch modes.

`x[:, [i, j]]` and `torch.LongTensor([i, j])` do that, and neither is a call that the observer sees.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphreplay.frameworks.torch import private

_CONVERSIONS = ("__index__", "__int__", "__float__", "__complex__", "__bool__")


class _Thread(threading.local):
    on_read: Callable[[torch.Tensor], None] | None = None


_this_thread = _Thread()
_lock = threading.Lock()
_users = 0


def _reporting(convert: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    def conversion(tensor: torch.Tensor) -> Any:
        if _this_thread.on_read is not None and private.modes_are_bypassed():
            _this_thread.on_read(tensor)
        return convert(tensor)

    return conversion


def is_reporting() -> bool:
    return _this_thread.on_read is not None


@contextlib.contextmanager
def hidden_reads(on_read: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """This wraps methods of `torch.Tensor` for the block, so it is only for calls that make such a literal."""
    global _users
    with _lock:
        for name in () if _users else _CONVERSIONS:
            setattr(torch.Tensor, name, _reporting(getattr(torch.Tensor, name)))
        _users += 1
    _this_thread.on_read = on_read
    try:
        yield
    finally:
        _this_thread.on_read = None
        with _lock:
            _users -= 1
            for name in () if _users else _CONVERSIONS:
                delattr(torch.Tensor, name)
