"""Which padded calls are checked against the unpadded call."""

import itertools
import operator
from collections.abc import Hashable, Iterable, Mapping

from graphreplay.function.cache.entries import CacheEntry
from graphreplay.reasons import Reason

# A little padding can change a result by less than the tolerance, so this much more is checked again.
_MORE_PADDING = 4
_GROWTH = 4
# A function may return zeros for ever.
_MOST_BLANK_CHECKS = 32
# Two dimensions can make thousands of shapes, so after this many the checks go by each one's sizes.
_SHAPES_CHECKED = 256

Sizes = Mapping[str, tuple[int, int]]  # for each dimension, a call's true size and its bucket's


class _Schedule:
    """Early values can hide a fault, so checks recur, but they grow rarer."""

    def __init__(self) -> None:
        self.wait = self._interval = self._blank_checks = 0

    def note_pass(self, is_blank: bool) -> bool:
        """Whether it counts. A blank check saw only zeros, which show little."""
        if is_blank and self._blank_checks < _MOST_BLANK_CHECKS:
            self._blank_checks += 1
            self.wait = 0
            return False
        if not self.wait:
            self.wait, self._interval = self._interval, _GROWTH * (self._interval or 1)
        return True


class _Shared:
    """What checks have shown of the function's code, which is the same for all its buckets."""

    def __init__(self) -> None:
        self.schedules: dict[Hashable, _Schedule] = {}
        self.traits: set[Hashable] = set()
        self.shapes = 0
        self.has_failed = False


class Checks:
    """Those of one graph."""

    def __init__(self, shared: _Shared) -> None:
        self.scales: dict[str, float] = {}  # the largest that each compared value has had, by its path
        self._shared = shared
        self._refusals: dict[Hashable, Reason] = {}
        self._passed: set[Hashable] = set()
        self._added: dict[str, int] = {}  # the most padding that has passed
        self._shapes: set[tuple[int, ...]] = set()  # the true sizes that have passed
        self._smallest: list[tuple[int, ...]] = []  # those with none below them in every dimension

    def refusal(self, sizes: Sizes) -> Reason | None:
        return self._refusals.get(_kind_of(sizes)) if self._refusals else None

    def has_passed(self, sizes: Sizes) -> bool:
        return _kind_of(sizes) in self._passed

    def skips(self, sizes: Sizes, checks_each_size: bool) -> bool:
        """Whether this call goes unchecked. It is counted if so."""
        if self._shared.has_failed:
            self._shared, self._added, self._shapes, self._smallest = _Shared(), {}, set(), []
        schedule = self._shared.schedules.get(kind := _kind_of(sizes))
        if schedule is None or not schedule.wait:
            return False
        if any(bucket - size > _MORE_PADDING * self._added.get(name, 0) for name, (size, bucket) in sizes.items()):
            return False
        if checks_each_size and not self._covers(sizes):
            return False
        schedule.wait -= 1
        self._passed.add(kind)
        return True

    def _covers(self, sizes: Sizes) -> bool:
        """Whether code that tests one size, compares two, or has a threshold on them all would have failed by now."""
        if (shape := _shape_of(sizes)) in self._shapes:
            return True
        shared = self._shared
        return shared.shapes >= _SHAPES_CHECKED and self._has_smaller(shape) and _traits_of(sizes) <= shared.traits

    def _has_smaller(self, shape: tuple[int, ...]) -> bool:
        """Whether a shape has passed that is no larger in any dimension."""
        return any(all(map(operator.le, each, shape)) for each in self._smallest)

    def note_pass(self, sizes: Sizes, is_blank: bool) -> None:
        self._passed.add(kind := _kind_of(sizes))
        for name, (size, bucket) in sizes.items():
            self._added[name] = max(bucket - size, self._added.get(name, 0))
        if self._shared.schedules.setdefault(kind, _Schedule()).note_pass(is_blank):
            self._shared.shapes += (shape := _shape_of(sizes)) not in self._shapes
            self._shared.traits |= _traits_of(sizes)
            self._shapes.add(shape)
            if not self._has_smaller(shape):
                self._smallest = [shape, *(each for each in self._smallest if not all(map(operator.le, shape, each)))]

    def note_failure(self, sizes: Sizes, reason: Reason) -> None:
        """The other graphs then start their checks again."""
        self._refusals[_kind_of(sizes)] = reason
        self._shared.has_failed = True


def _kind_of(sizes: Sizes) -> Hashable:
    """A function that suits a padded batch may not suit a padded length, and squeeze() treats a size of 1 apart."""
    return frozenset((name, size == 1) for name, (size, bucket) in sizes.items() if size != bucket)


def _shape_of(sizes: Sizes) -> tuple[int, ...]:
    return tuple(size for size, _ in sizes.values())


def _traits_of(sizes: Sizes) -> set[Hashable]:
    """Each size that is padded, and how the sizes compare with each other before and after."""
    pairs = itertools.combinations(sizes.values(), 2)
    order = tuple((a < b, a > b) for first, second in pairs for a, b in zip(first, second, strict=True))
    return {order, *((name, size, bucket) for name, (size, bucket) in sizes.items() if size != bucket)}


def new_checks(graph: CacheEntry, specs: str, others: Iterable[CacheEntry]) -> Checks:
    """They share a schedule with any graph that differs from this one, whose guards hold now, only in its shapes."""
    facts = _without_shapes(graph)
    for other in others:
        known = other.paddings.get(specs)
        if known and not known._shared.has_failed and _without_shapes(other) == facts and other.guards.hold():
            return Checks(known._shared)
    return Checks(_Shared())


def _without_shapes(graph: CacheEntry) -> dict[str, str]:
    return {name: text for name, text in graph.facts.items() if not name.endswith((" shape", " strides"))}
