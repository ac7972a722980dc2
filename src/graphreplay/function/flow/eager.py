"""Marking a function to run in Python between two pieces of graph."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from graphreplay import frameworks
from graphreplay.backend import call_unobserved
from graphreplay.errors import CaptureError, InputError
from graphreplay.function.flow.handlers import EagerCall, this_thread
from graphreplay.function.state import observer

F = TypeVar("F", bound=Callable[..., Any])


def eager(function: F) -> F:
    """Inside a graphed function, run this one in Python on every call, between two pieces of graph.

    It may log, read device values on the host, and launch kernels that cannot be captured.
    """
    if not callable(function):
        raise InputError(f"eager takes a function, not {function!r}.")
    born_in = this_thread.handler and this_thread.handler.token

    def call_eagerly(*args: Any, **kwargs: Any) -> Any:
        if (handler := this_thread.handler) is not None:
            return call_unobserved(handler.call_eagerly, EagerCall(function, args, kwargs, handler.token is born_in))
        if frameworks.is_capturing():
            raise CaptureError("An eager function was called under a manual capture, whose replays would leave it out.")
        if observer.this_thread.observer:
            observer.this_thread.observer.follow(function)
        return function(*args, **kwargs)

    call_unobserved(functools.update_wrapper, call_eagerly, function, updated=())
    if type(function) is not FunctionType:
        # Guards would follow it to the object that a method belongs to, such as the list that it appends to.
        del call_eagerly.__wrapped__  # type: ignore[attr-defined]
    return call_eagerly  # type: ignore[return-value]
