"""The public functions for control flow: `eager`, and the branches and loops that the device decides.

Outside a capture they are a plain call, and Python's `if` and `while`.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NoReturn, TypeVar

from graphreplay import frameworks
from graphreplay.backend import Brancher, call_unobserved
from graphreplay.errors import CaptureError, InputError
from graphreplay.function.flow.handlers import EagerCall, FlowHandler
from graphreplay.function.state.observer import this_thread
from graphreplay.function.values import pytree
from graphreplay.reasons import FIXES, refuse

F = TypeVar("F", bound=Callable[..., Any])

T = TypeVar("T")

_AS_TENSOR = "Make that value a tensor."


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
        if this_thread.observer:
            this_thread.observer.follow(function)
        return function(*args, **kwargs)

    call_unobserved(functools.update_wrapper, call_eagerly, function, updated=())
    if type(function) is not FunctionType:
        # Guards would follow it to the object that a method belongs to, such as the list that it appends to.
        del call_eagerly.__wrapped__  # type: ignore[attr-defined]
    return call_eagerly  # type: ignore[return-value]


def cond(pred: Any, true_fn: Callable[..., T], false_fn: Callable[..., T], *operands: Any) -> T:
    """`true_fn(*operands)` if the one element of `pred` is true, and otherwise `false_fn(*operands)`."""
    _require_functions(true_fn=true_fn, false_fn=false_fn)
    if (nodes := _Nodes.for_choice(pred, "pred")) is None:
        return _copied((true_fn if pred else false_fn)(*operands), pred)
    result: T = call_unobserved(nodes.switch, pred, True, {"false_fn": false_fn, "true_fn": true_fn}, operands)
    return result


def switch(index: Any, branches: Sequence[Callable[..., T]], *operands: Any) -> T:
    """`branches[index](*operands)`. An index out of range is clamped, since a device cannot raise."""
    if not isinstance(branches, Sequence) or not branches:
        raise InputError(f"branches must be a list or a tuple of at least one function, not {branches!r}.")
    named = {f"branches[{number}]": each for number, each in enumerate(branches)}
    _require_functions(**named)
    if not frameworks.is_whole_number(index):
        raise InputError(f"index must be a whole number or a tensor with one, not {getattr(index, 'dtype', index)!r}.")
    if (nodes := _Nodes.for_choice(index, "index")) is None:
        return _copied(branches[min(max(operator.index(index), 0), len(branches) - 1)](*operands), index)
    result: T = call_unobserved(nodes.switch, index, False, named, operands)
    return result


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carry: Sequence[Any], max_iterations: int | None = None
) -> tuple[Any, ...]:
    """Repeat `carry = body_fn(*carry)` while `cond_fn(*carry)` is true, and return the last carry as a tuple."""
    _require_functions(cond_fn=cond_fn, body_fn=body_fn)
    if not isinstance(carry, tuple | list):
        raise InputError(f"carry must be a tuple, such as (x,), not a {type(carry).__name__}.")
    if max_iterations is not None and (type(max_iterations) is not int or not 0 <= max_iterations < 1 << 63):
        raise InputError(f"max_iterations must be a whole number, 0 or more, or None, not {max_iterations!r}.")
    carry, left, is_copy = tuple(carry), max_iterations, False
    while True:
        flag = cond_fn(*carry)
        if (nodes := _Nodes.for_choice(flag, "what cond_fn returns")) is not None:
            return call_unobserved(nodes.loop, flag, cond_fn, body_fn, carry, left)
        if not flag or left == 0:
            last: tuple[Any, ...] = _copied(carry, flag)
            return last
        if frameworks.is_array(flag) and not is_copy:
            carry, is_copy = _copied(carry, flag), True
        carry, left = _next_carry(body_fn(*carry), len(carry)), left and left - 1


def _copied(value: T, choice: Any) -> T:
    """A node's results share no memory with anything. Neither do these, so that no write can tell the two apart."""
    if not frameworks.is_array(choice):
        return value
    structure, arrays = _split(value)
    copy: T = pytree.join(structure, map(frameworks.dense_copy, arrays))
    return copy


def _next_carry(result: Any, length: int) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) and length == 1:
        return (result,)
    if not isinstance(result, tuple | list) or len(result) != length:
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise InputError(f"body_fn must return a tuple of {length}, like the carry, but it returned {found}.")
    return tuple(result)


def _require_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise InputError(f"{name} must be a function, not a {type(function).__name__}.")


class _Nodes:
    """Puts functions of any values into conditional nodes, which know only arrays."""

    def __init__(self, brancher: Brancher, handler: FlowHandler | None) -> None:
        self._brancher, self._is_manual = brancher, handler is None
        self._run = (handler or FlowHandler()).run_body

    @classmethod
    def for_choice(cls, choice: Any, name: str) -> "_Nodes | None":
        if not frameworks.is_array(choice):
            return None
        if math.prod(choice.shape) != 1:
            raise InputError(f"{name} must have one element, but its shape is {tuple(choice.shape)}.")
        handler = this_thread.handler
        brancher = frameworks.manual_brancher(choice) if handler is None else handler.brancher
        return cls(brancher, handler) if brancher is not None and brancher.is_on_device(choice) else None

    def switch(self, choice: Any, is_test: bool, branches: dict[str, Any], operands: tuple[Any, ...]) -> Any:
        first: list[Any] = []

        def branch(name: str) -> list[Any]:
            structure, arrays = _split(self._run(branches[name], operands))
            first[:] = first or (name, structure, _kinds(arrays))
            self._compare("the result", first, (name, structure, _kinds(arrays)))
            return arrays

        arrays = self._brancher.switch(choice, is_test, [functools.partial(branch, name) for name in branches])
        return pytree.join(first[1], iter(arrays))

    def loop(self, flag: Any, cond_fn: Any, body_fn: Any, carry: tuple[Any, ...], limit: int | None) -> tuple[Any, ...]:
        structure, start = _split(carry)

        def body(arrays: list[Any]) -> list[Any]:
            after, values = _split(_next_carry(self._run(body_fn, pytree.join(structure, iter(arrays))), len(carry)))
            self._compare("carry", ("the start", structure, _kinds(start)), ("body_fn", after, _kinds(values)))
            return values

        def test(arrays: list[Any]) -> Any:
            again = self._run(cond_fn, pytree.join(structure, iter(arrays)))
            if not self._brancher.is_on_device(again):
                self._fail("conditional", "cond_fn returns a device value only at first")
            return again

        last: tuple[Any, ...] = pytree.join(structure, iter(self._brancher.loop(flag, start, body, test, limit)))
        return last

    def _compare(self, root: str, one: Sequence[Any], other: Sequence[Any]) -> None:
        """Each is a name, a structure, and the kinds of its arrays."""
        kinds = iter(zip(one[2], other[2], strict=False))
        for (path, old), (_, new) in zip(pytree.parts(one[1], root), pytree.parts(other[1], root), strict=True):
            if pytree.Leaf in (type(old), type(new)) and pytree.Branch not in (type(old), type(new)):
                if old != new:
                    message = f"{path} is a Python value that differs between {one[0]} and {other[0]}"
                    self._fail("conditional", message, _AS_TENSOR)
                continue
            texts = next(kinds) if type(old) is type(new) is str else (pytree.brief(old), pytree.brief(new))
            if texts[0] != texts[1] or (type(old) is pytree.Branch and old.layout != new.layout):
                self._fail("mismatch", f"{path} is {texts[0]} from {one[0]}, but {texts[1]} from {other[0]}")

    def _fail(self, kind: str, message: str, fix: str | None = None) -> NoReturn:
        if not self._is_manual:
            raise refuse(kind, message, fix)
        error = InputError if kind == "mismatch" else CaptureError
        raise error(f"A conditional node cannot be captured: {message}. {fix or FIXES[kind]}")


def _split(value: Any) -> tuple[Any, list[Any]]:
    arrays: list[Any] = []
    return pytree.split(value, frameworks.is_array, arrays), arrays


def _kinds(arrays: list[Any]) -> list[str]:
    return [f"an array of shape {tuple(each.shape)} and dtype {each.dtype}" for each in arrays]
