"""What `buckets="auto"` has learned about a function, and the `Buckets` that follow from it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from graphreplay.backend import Backend
from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.cache.table import put_within
from graphreplay.function.serving.buckets import Buckets
from graphreplay.function.serving.dimensions import (
    Axis,
    Dimensions,
    Path,
    Sample,
    Shapes,
    Specs,
    arrays_among,
    leaves_of,
    shapes_of,
)
from graphreplay.function.serving.ladder import Ladder
from graphreplay.function.serving.padding import NamedArguments
from graphreplay.function.values.signature import Arguments, Function, Roles
from graphreplay.reasons import Reason, reason_here

_MOST_FORMS, _MOST_REFUSALS = 32, 16
_CALLS_TO_CAPTURE = 3
_FLAGS = (bool, str, type(None))  # these often choose what a function returns
_ONLY_WHOLE_NUMBERS = "its results are all whole numbers, in which a check could miss what padding changes"
_RETURN_SCORES = "Return the scores and pick from them after the call, or give graphed a Buckets of your own."


class _Refusal(NamedTuple):
    """Padding these axes together failed. That may be so only in one state, such as a module's training mode."""

    axes: frozenset[Axis]
    reason: Reason
    graph: Callable[[], CacheEntry | None]  # its guards know the state
    ambient: Any
    is_evident: bool  # from any such graph, with no check. It can then end with this one.

    def applies(self, backend: Backend) -> bool:
        if self.ambient not in (None, backend.ambient()):
            return False
        return not self.is_evident if (graph := self.graph()) is None else graph.guards.hold()


class Guess(NamedTuple):
    buckets: Buckets  # only its specs count
    specs: str  # as text. A check holds only for the specs that it was made with.


class Form:
    """The calls whose arguments have one structure. Hold the engine's mutex to use it."""

    def __init__(self, parameters: NamedArguments) -> None:
        self.parameters = parameters
        self.dimensions = Dimensions([])
        self.tried: set[Hashable] = set()  # paddings that have been through a dry run
        self.failed_tries = 0
        self._ladders: defaultdict[Axis, Ladder] = defaultdict(Ladder)
        self._fills: dict[Path, Any] = {}
        self._refusals: list[_Refusal] = []
        self._passed: set[Axis] = set()
        self._guesses: dict[tuple[str, ...], Guess] = {}
        self._padded: tuple[str, ...] = ()  # in the latest call
        self._calls = 0  # since the latest sample
        self._has_floats = False

    def axis(self, name: str) -> Axis:
        """It identifies the dimension, whose name can change as more is learned."""
        return self.dimensions.axes[name][0]

    def ladder(self, name: str) -> Ladder:
        return self._ladders[self.axis(name)]

    def trial_key(self, name: str, size: int) -> tuple[Axis, int | None]:
        """One dry run stands for all sizes that real calls have reached. A table of positions may end beyond those."""
        return self.axis(name), size if size > self.ladder(name).largest_seen else None

    def sizes_in(self, shapes: Shapes) -> dict[str, int] | None:
        """Counts the call. None if it should run unpadded, and become a sample."""
        sizes = self.dimensions.sizes_in(shapes)
        self._calls += sizes is not None
        return sizes

    def learn(self, sample: Sample, has_floats: bool) -> None:
        before = self.dimensions
        if before.sizes_in(sample.given) is not None:
            return  # Another thread was quicker.
        self.dimensions, self._guesses = Dimensions([*before.samples, sample]), {}
        self._has_floats |= has_floats
        for name in self.dimensions.axes:
            (path, index), ladder = self.axis(name), self.ladder(name)
            ladder.largest_seen = max(ladder.largest_seen, *(x.given[path][index] for x in self.dimensions.samples))
            if (path, index) in before.fixed and self._calls >= _CALLS_TO_CAPTURE:
                ladder.add(before.fixed[path, index])  # It has graphs, and is likely to stay the usual size.
        self._calls = 0

    def expect(self, examples: Sequence[Shapes]) -> Buckets | None:
        """Buckets for all sizes between those of the examples, if they differ. It cuts no result."""
        dimensions, sizes = Dimensions([Sample(each, {}, {}) for each in examples]), {}
        for name, axes in dimensions.axes.items():
            seen = [each[axes[0][0]][axes[0][1]] for each in examples]
            ladder = self._ladders[axes[0]]
            ladder.cover(max(min(seen), 1), max(seen))
            sizes[name] = ladder.sizes
        return Buckets(sizes, *dimensions.specs(sizes, self._fills).nested()) if sizes else None

    def unpadded(self, backend: Backend) -> dict[str, Reason]:
        """The dimensions that must now keep their true sizes."""
        if self._has_floats and not self._refusals:
            return {}
        names = {self.axis(name): name for name in self.dimensions.axes}
        if names and not self._has_floats:
            return dict.fromkeys(names.values(), reason_here("padding", _ONLY_WHOLE_NUMBERS, _RETURN_SCORES))
        found: dict[Axis, Reason] = {}
        for each in sorted(self._refusals, key=lambda each: len(each.axes)):
            if each.axes.isdisjoint(found) and each.axes <= names.keys() and each.applies(backend):
                # Of several, blame the one that costs the fewest graphs. If that is wrong, the other fails alone.
                blamed = min(each.axes, key=lambda x: (x in self._passed, self._ladders[x].largest_seen, names[x]))
                found[blamed] = each.reason
        return {names[axis]: reason for axis, reason in found.items()}

    def bucket_for(self, sizes: Mapping[str, int], most_graphs: int) -> dict[str, int]:
        self._padded, ladders = tuple(sizes), {name: self.ladder(name) for name in sizes}
        graphs = math.prod(len(each.sizes) for each in ladders.values())
        return {
            name: each.bucket_for(sizes[name], graphs + graphs // max(len(each.sizes), 1) <= most_graphs)
            for name, each in ladders.items()
        }

    def guess(self, padded: tuple[str, ...]) -> Guess:
        if padded not in self._guesses:
            specs = self.dimensions.specs(padded, self._fills).nested()
            self._guesses[padded] = Guess(Buckets(dict.fromkeys(padded, (1,)), *specs), repr(specs))
        return self._guesses[padded]

    def learn_fills(self, fills: Mapping[Path, Any]) -> bool:
        """Whether any was new."""
        if new := {path: fill for path, fill in fills.items() if fill and path not in self._fills}:
            self._fills, self._guesses = self._fills | new, {}
        return bool(new)

    def note_pass(self, axes: Collection[Axis]) -> None:
        self._passed.update(axes)

    def note_refusal(
        self, axes: Collection[Axis], reason: Reason, graph: CacheEntry | None, ambient: Any, is_evident: bool = False
    ) -> None:
        """Without a graph, it holds in every state."""
        refusal = _Refusal(frozenset(axes), reason, weakref.ref(graph) if graph else lambda: None, ambient, is_evident)
        self._refusals = [*self._refusals[1 - _MOST_REFUSALS :], refusal]

    def equivalent(self) -> tuple[dict[str, list[int]], Specs] | None:
        """What the latest call went by."""
        sizes = {name: self.ladder(name).sizes for name in self._padded if name in self.dimensions.axes}
        sizes = {name: each for name, each in sizes.items() if each}
        return (sizes, self.dimensions.specs(sizes, self._fills)) if sizes else None


class AutomaticBuckets:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._parameters: dict[Hashable, NamedArguments] = {}
        self._forms: dict[Hashable, Form] = {}

    def form_of(self, arguments: Arguments, roles: Roles) -> tuple[Form, dict[Path, Any]]:
        """With the call's arrays."""
        args, kwargs = arguments
        if (parameters := self._parameters.get(passing := (len(args), *kwargs))) is None:
            parameters = NamedArguments(self._function, kwargs)
            put_within(_MOST_FORMS, self._parameters, passing, parameters)
        leaves = leaves_of(parameters.given(args, kwargs), roles)
        arrays = arrays_among(leaves, roles)
        ranks = frozenset((path, len(each.shape)) for path, each in arrays.items())
        key = ranks, frozenset(leaf for leaf in leaves.items() if type(leaf[1]) in _FLAGS)
        if (form := self._forms.get(key)) is None:
            put_within(_MOST_FORMS, self._forms, key, form := Form(parameters))
        return form, arrays

    def equivalents(self) -> list[str]:
        """As Python. Forms share one `Buckets` where their specs agree."""
        found: list[tuple[dict[str, list[int]], Specs]] = []
        for sizes, specs in filter(None, map(Form.equivalent, self._forms.values())):
            for index, (known, other) in enumerate(found):
                if merged := other.merged(specs):
                    found[index] = known | {name: known.get(name, []) + each for name, each in sizes.items()}, merged
                    break
            else:
                found.append((sizes, specs))
        return [f"gr.{Buckets(sizes, *specs.nested())!r}" for sizes, specs in found]


def sample_of(form: Form, given: Shapes, arguments: Arguments, result: Any, roles: Roles) -> tuple[Sample, bool]:
    """After a call. With whether a check would have real numbers to compare, or else no result at all."""
    named = form.parameters.given(*arguments)
    left = {path: x for path, x in arrays_among(leaves_of(named, roles), roles).items() if path not in given}
    is_an_argument = any(result is each for each in named.values())
    returned = {} if is_an_argument else arrays_among(leaves_of(result, roles), roles)
    results = [*left.values(), *returned.values()]
    return Sample(given, shapes_of(left), shapes_of(returned)), not results or any(_is_real(x, roles) for x in results)


def _is_real(array: Any, roles: Roles) -> bool:
    dtype = roles.arrays.format(roles.describe(array) or ())["dtype"]
    return "float" in dtype or "complex" in dtype
