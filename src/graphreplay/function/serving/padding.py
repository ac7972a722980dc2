"""One call's arguments found by name and padded up to their bucket, and its result cut back."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphreplay.errors import InputError
from graphreplay.function.serving.buckets import Buckets
from graphreplay.function.serving.specs import Contents, Mapper, Spec, role_under
from graphreplay.function.values.containers import ContainerType
from graphreplay.function.values.signature import ARRAY, Arguments, Roles


def _parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **keywords: None).parameters


class NamedArguments:
    """Finds the arguments that an option names, however they were passed. `*args` is one argument, a tuple."""

    def __init__(self, function: Callable[..., Any], names: Iterable[str], option: str | None = None) -> None:
        """With no `option`, the names are a call's keywords, and it finds all that the function has a place for."""
        declared = _parameters_of(function)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in declared.values())
        if option is None:
            names = [*declared, *(names if takes_any else ())]
        positional = [name for name, each in declared.items() if each.kind <= each.VAR_POSITIONAL]
        self._rest = next((name for name, each in declared.items() if each.kind is each.VAR_POSITIONAL), None)
        self._positions = {name: positional.index(name) if name in positional else None for name in names}
        if unknown := [name for name in self._positions if name not in declared and not takes_any]:
            raise InputError(f"{option} names the argument '{unknown[0]}', but the function takes {list(declared)}.")
        self.defaults = {
            name: declared[name].default
            for name in self._positions.keys() & declared.keys()
            if declared[name].kind is not inspect.Parameter.POSITIONAL_ONLY
        }

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        found = {}
        for name, position in self._positions.items():
            if position is not None and position < len(args):
                found[name] = args[position:] if name == self._rest else args[position]
            elif name in kwargs:
                found[name] = kwargs[name]
        return found

    def replaced(self, args: tuple[Any, ...], kwargs: dict[str, Any], values: dict[str, Any]) -> Arguments:
        positional, keywords = list(args), dict(kwargs)
        for name, value in values.items():
            if (position := self._positions[name]) is None or position >= len(args):
                keywords[name] = value
            elif name == self._rest:
                positional[position:] = value
            else:
                positional[position] = value
        return tuple(positional), keywords


class _Container(NamedTuple):
    """An argument's mutable container, which was copied to hold padded arrays."""

    original: Any
    padded: Any
    kind: ContainerType
    spec: Any
    path: str
    contents: Contents  # of the copy, before the call


def _is_same(first: Contents, second: Contents) -> bool:
    return first[0] == second[0] and all(map(operator.is_, first[1], second[1]))


class _Copy(NamedTuple):
    original: Any
    padded: Any
    write_count: int
    path: str
    before: Any


class Padding:
    """`sizes` has the true size of each named dimension that the arguments have.

    `written` has the paths of the arrays that calls of this function have written, and is added to. Specs that are a
    guess come with `guessed_sizes`, and a result that they do not fit is left as it is, for the check to find.
    """

    def __init__(
        self,
        buckets: Buckets,
        parameters: NamedArguments,
        roles: Roles,
        written: set[str],
        arguments: Arguments,
        guessed_sizes: dict[str, int] | None = None,
    ) -> None:
        self._written, self._guessed_sizes = written, guessed_sizes
        self._buckets, self._parameters, self._roles, self.arguments = buckets, parameters, roles, arguments
        given = parameters.given(*arguments)
        self._given = {name: value for name, value in given.items() if value is not None and name in buckets._inputs}
        self.sizes = dict(guessed_sizes or {})
        self.paths: dict[str, str] = {}  # where each dimension was first seen
        self.axes: dict[int, list[tuple[int, str]]] = {}  # the named ones, by the ids of the resized arguments' arrays
        self._copies: list[_Copy] = []
        self._containers: list[_Container] = []
        self._originals: dict[int, Any] = {}  # by the ids of the copies, which `_copies` and `_remade` keep alive
        self._expected: set[str] = set()  # the paths of the arrays that the graph may write
        self._bucket: dict[str, int] = {}
        for name, value in self._given.items():
            role = role_under(buckets._inputs[name], value, roles)
            if role is not ARRAY and type(role) is not ContainerType:
                raise InputError(f"The buckets pad the argument {name}, but it is a {type(value).__name__}.")
        if guessed_sizes is None:
            self._map(self._measure)
        if not self.sizes:
            raise InputError(f"The buckets pad {list(buckets._inputs)}, but the call has no array by such a name.")

    def like(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Padding":
        other = Padding(
            self._buckets, self._parameters, self._roles, self._written, (args, kwargs), self._guessed_sizes
        )
        other._expected = self._expected
        return other

    def _map(self, change: Any) -> dict[str, Any]:
        mapper = Mapper(self._roles, change)
        self._remade = mapper.remade
        return {name: mapper(self._buckets._inputs[name], value, name) for name, value in self._given.items()}

    def _measure(self, array: Any, spec: Spec, path: str) -> Any:
        self._axes_of(array, spec, path)
        return array

    def _axes_of(self, array: Any, spec: Spec, path: str) -> list[tuple[int, str]]:
        """Its named dimensions, whose sizes must agree with the other arrays'."""
        axes = spec.axes(shape := array.shape, path)
        for axis, name in axes:
            size, first = shape[axis], self.paths.setdefault(name, path)
            if self.sizes.setdefault(name, size) != size:
                raise InputError(f"The dimension '{name}' is {self.sizes[name]} in {first}, but {size} in {path}.")
        return axes

    def resized(self, bucket: dict[str, int]) -> Arguments:
        """New arrays, so that no padding is left over from an earlier call."""
        arrays = self._roles.arrays
        self._bucket, self._copies, self.axes = bucket, [], {}

        def resize(array: Any, spec: Spec, path: str) -> Any:
            axes = self._axes_of(array, spec, path)
            sizes = {axis: bucket[name] for axis, name in axes if bucket[name] != self.sizes[name]}
            if not sizes:
                self.axes[id(array)] = axes
                return array
            try:
                copy = arrays.resized(array, sizes, spec.fill)
            except (RuntimeError, NotImplementedError, OverflowError) as error:
                if "memory" in str(error):
                    raise
                cause = str(error).partition("\n")[0]
                raise InputError(f"The buckets cannot pad {path} with {spec.fill!r}: {cause}") from error
            before = self._before_writes(copy, array) if path in self._written else None
            self._copies.append(_Copy(array, copy, arrays.write_count(copy), path, before))
            self.axes[id(copy)] = axes
            return copy

        values, self._containers = self._map(resize), []
        self._originals = {id(each.padded): each.original for each in self._copies}
        for original, copy, spec, path in self._remade:
            self._originals[id(copy)] = original
            if type(kind := self._roles.of(copy)) is ContainerType and kind.mutable:
                self._containers.append(_Container(original, copy, kind, spec, path, kind.split(copy)))
        return self._parameters.replaced(*self.arguments, values)

    def is_copy(self, value: Any) -> bool:
        return id(value) in self._originals

    def containers(self) -> list[Any]:
        """The mutable ones that were copied."""
        return [each.original for each in self._containers]

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that gives those containers back what they hold now."""
        saved = [(each.kind, each.original, each.kind.split(each.original)) for each in self._containers]

        def restore() -> None:
            for kind, container, contents in saved:
                if not _is_same(kind.split(container), contents):
                    kind.fill(container, *contents)

        return restore

    def _before_writes(self, copy: Any, array: Any) -> Any:
        return self._roles.arrays.before_writes(copy, dict(enumerate(array.shape)))

    def expect_writes(self, padded: Sequence[Any]) -> None:
        """Before the call. Write counts miss other libraries' kernels, and writes through `.data`."""
        for index, each in enumerate(self._copies):
            if any(each.padded is array for array in padded):
                if each.before is None:
                    self._copies[index] = each._replace(before=self._before_writes(each.padded, each.original))
                self._expected.add(each.path)
                self._written.add(each.path)

    def originals(self) -> list[Any]:
        """The arrays that were resized."""
        return [each.original for each in self._copies]

    def unpadded(self, arrays: Sequence[Any]) -> list[Any]:
        return [self._originals.get(id(each), each) for each in arrays]

    def finish(self, result: Any) -> Any:
        """After a call on the resized arguments: hands its writes to the true ones, and cuts its result."""
        arrays = self._roles.arrays
        for array, copy, count, path, before in self._copies:
            if (is_counted := arrays.write_count(copy) != count) or path in self._expected:
                write = arrays.write if is_counted else arrays.write_uncounted
                write(array, arrays.narrowed(copy, dict(enumerate(array.shape))), before)
                self._written.add(path)
        mapper = Mapper(self._roles, self._cut_if_it_fits, self._originals)
        for original, copy, kind, spec, path, before in self._containers:
            if not _is_same(contents := kind.split(copy), before):
                # The spec was written for what the container held before, so it need not fit.
                with contextlib.suppress(InputError):
                    kind.fill(original, contents[0], mapper.children(spec, copy, kind, contents, path))
        if self._guessed_sizes is None:
            return mapper.continued_with(self._cut)(self._buckets._outputs, result, "the result")
        try:
            return mapper(self._buckets._outputs, result, "the result")
        except InputError:
            return result

    def _cut_if_it_fits(self, array: Any, spec: Spec, path: str) -> Any:
        try:
            return self._cut(array, spec, path)
        except InputError:
            return array

    def _cut(self, array: Any, spec: Spec, path: str) -> Any:
        sizes = {}
        for axis, name in spec.axes(array.shape, path):
            if array.shape[axis] != self._bucket.get(name):
                raise InputError(
                    f"The buckets call dimension {axis} of {path} '{name}', but its size is {array.shape[axis]} where "
                    f"the arguments' is {self._bucket.get(name)}. Give outputs one spec for each array."
                )
            sizes[axis] = self.sizes[name]
        return self._roles.arrays.narrowed(array, sizes)
