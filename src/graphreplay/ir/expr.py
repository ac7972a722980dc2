"""Expressions for the Python side of a captured call: the value that it returns, and what it stores.

A replay runs none of the function's Python. It evaluates these instead, from its own arguments and the graph's outputs.
"""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

# The objects made so far in one replay, so that two references to one object in the capture are to one object again.
Made = dict["Expr", Any]


class Factory(Protocol):
    """Makes instances of one class without running its code. A layout is all of an instance but its parts."""

    cls: Any
    mutable: bool

    def make(self, layout: Any, parts: Sequence[Any], /) -> Any: ...

    def blank(self, layout: Any, /) -> Any: ...

    def fill(self, value: Any, layout: Any, parts: Sequence[Any], /) -> None: ...

    def format(self, layout: Any, parts: Sequence[str], /) -> str: ...


class Writable(Protocol):
    """Python state that outlives a call, such as an object's attributes or a list's items."""

    def put(self, key: Any, value: Any, /) -> None: ...

    def rewrite(self, old: dict[Any, Any], new: dict[Any, Any], /) -> None: ...


class Expr:
    __slots__ = ()

    def evaluate(self, args: Sequence[Any], outputs: Sequence[Any], made: Made) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, slots=True, eq=False)
class Const(Expr):
    """The same object on every replay."""

    value: Any

    def evaluate(self, args: Sequence[Any], outputs: Sequence[Any], made: Made) -> Any:
        return self.value

    def __str__(self) -> str:
        return reprlib.repr(self.value)


@dataclass(frozen=True, slots=True)
class Arg(Expr):
    """One of the caller's objects, by its position among the flattened arguments."""

    position: int

    def evaluate(self, args: Sequence[Any], outputs: Sequence[Any], made: Made) -> Any:
        return args[self.position]

    def __str__(self) -> str:
        return f"arg{self.position}"


@dataclass(frozen=True, slots=True)
class Output(Expr):
    """One of the arrays that the graph produces."""

    position: int

    def evaluate(self, args: Sequence[Any], outputs: Sequence[Any], made: Made) -> Any:
        return outputs[self.position]

    def __str__(self) -> str:
        return f"out{self.position}"


@dataclass(frozen=True, slots=True, eq=False)
class Apply(Expr):
    """The result of a function that has no effects. With `once`, all uses in one replay get the same object."""

    function: Callable[..., Any]
    parts: Sequence[Expr]
    once: bool = False

    def evaluate(self, args: Sequence[Any], outputs: Sequence[Any], made: Made) -> Any:
        value = self.function(*[part.evaluate(args, outputs, made) for part in self.parts])
        return made.setdefault(self, value) if self.once else value

    def __str__(self) -> str:
        return f"{self.function.__name__}({', '.join(map(str, self.parts))})"


@dataclass(frozen=True, slots=True, eq=False)
class Build(Expr):
    """A new container or plain object, made once in each replay. The parts of a mutable one may lead back to it."""

    factory: Factory
    layout: Any
    parts: list[Expr] = field(default_factory=list)

    def evaluate(self, args: Sequence[Any], outputs: Sequence[Any], made: Made) -> Any:
        if self in made:
            return made[self]
        factory, layout = self.factory, self.layout
        if factory.mutable:
            value = made[self] = factory.blank(layout)
            factory.fill(value, layout, [part.evaluate(args, outputs, made) for part in self.parts])
            return value
        return made.setdefault(self, factory.make(layout, [part.evaluate(args, outputs, made) for part in self.parts]))

    @reprlib.recursive_repr()
    def __str__(self) -> str:
        return self.factory.format(self.layout, list(map(str, self.parts)))


class Assign(NamedTuple):
    """Sets an attribute, an item or a variable. `name` is how the user's code would spell it."""

    name: str
    place: Writable
    key: Any
    value: Expr

    def __str__(self) -> str:
        return f"{self.name} = {self.value}"


class Rewrite(NamedTuple):
    """Changes which keys a container in the state has. Guards have checked that it holds `old`."""

    name: str
    place: Writable
    old: dict[Any, Any]
    new: dict[Any, Expr]

    def __str__(self) -> str:
        return f"{self.name}[:] = {{{', '.join(f'{key!r}: {value}' for key, value in self.new.items())}}}"


class Refill(NamedTuple):
    """Replaces all that a container among the arguments holds."""

    target: Arg
    contents: Build

    def __str__(self) -> str:
        return f"{self.target}[:] = {self.contents}"


class Call(NamedTuple):
    """Gives a value to a function such as a list's `append`."""

    function: Expr
    value: Expr

    def __str__(self) -> str:
        return f"{self.function}({self.value})"


@dataclass(frozen=True)
class Epilogue:
    """All that a replay does in Python after its launch: the call's effects in this order, and then its result."""

    assigns: Sequence[Assign]
    rewrites: Sequence[Rewrite]
    refills: Sequence[Refill]
    calls: Sequence[Call]
    result: Expr

    @property
    def effects(self) -> list[Assign | Rewrite | Refill | Call]:
        return [*self.assigns, *self.rewrites, *self.refills, *self.calls]

    def run(self, args: Sequence[Any], outputs: Sequence[Any]) -> Any:
        made: Made = {}
        for _, place, key, value in self.assigns:
            place.put(key, value.evaluate(args, outputs, made))
        for _, place, old, new in self.rewrites:
            place.rewrite(old, {key: value.evaluate(args, outputs, made) for key, value in new.items()})
        for target, contents in self.refills:
            parts = [part.evaluate(args, outputs, made) for part in contents.parts]
            contents.factory.fill(args[target.position], contents.layout, parts)
        for function, value in self.calls:
            function.evaluate(args, outputs, made)(value.evaluate(args, outputs, made))
        return self.result.evaluate(args, outputs, made)

    def compile(self) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        """`run`, or a quicker equivalent for a call that only returns a tuple of its outputs."""
        result = self.result
        if self.effects or not isinstance(result, Build) or result.factory.cls is not tuple:
            return self.run
        count = len(result.parts)
        is_in_order = result.parts == list(map(Output, range(count)))
        return (lambda args, outputs: tuple(outputs[:count])) if is_in_order else self.run

    def __str__(self) -> str:
        return "\n".join([*map(str, self.effects), f"return {self.result}"])
