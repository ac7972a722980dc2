"""Notices signatures that never repeat, and cures them or proposes the options that would."""

import ast
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from graphreplay.function.state.places import reference
from graphreplay.function.values.signature import METHOD, NUMBER, STATE, Facts, FlatArgs, nearest_difference, owner_of
from graphreplay.reasons import Reason, reason_here

# Objects that die between calls are surely data. Those that live on may be caches, taking turns.
_RUN_OF_DEAD, _RUN_OF_LIVING = 2, 6
# Shapes and whole numbers often come round again after a while. Floats and new objects rarely do.
_SUSPICIOUS_RUN, _CERTAIN_RUN = 8, 24
_NUMBER = re.compile(r"-?(\d[\d.e+-]*|inf|nan)")
_MOST_SIZES = 6


class FreshObjects:
    """Notices an argument that is a new object on each call, such as a batch, and has its class treated as data."""

    def __init__(self) -> None:
        self._earlier: deque[object] = deque(maxlen=_RUN_OF_DEAD + 1)  # held, so that their ids are not reused
        self.reset()

    def reset(self) -> None:
        self._previous: list[tuple[type, Callable[[], Any]]] = []
        self._earlier.clear()
        self._run = self._run_of_dead = 0

    def note(self, flat: FlatArgs) -> None:
        pairs = zip(flat.states, self._previous, strict=False)
        new = [(cls, old) for state, (cls, old) in pairs if type(state) is cls and old() is not owner_of(state)]
        self._run = self._run + 1 if new else 0
        self._run_of_dead = self._run_of_dead + 1 if any(_is_dead(old) for _, old in new) else 0
        if self._run_of_dead >= _RUN_OF_DEAD or self._run >= _RUN_OF_LIVING:
            for cls, _ in new:
                flat.roles.treat_as_data(cls)
        self._earlier.append(self._previous)
        self._previous = [(type(state), reference(owner_of(state))) for state in flat.states]


def _is_dead(held: Callable[[], Any]) -> bool:
    if type(held) is weakref.ref:
        return held() is None
    # How many references the counting itself makes differs between versions of Python.
    return _count_references(held) <= _count_references(reference(object()))


def _count_references(held: Callable[[], Any]) -> int:
    return sys.getrefcount(held())


class NewSignatures:
    """Follows a run of calls that each bring a signature never seen before. The first `expected` do not count."""

    def __init__(self, expected: int, facts: Callable[[Any], Facts]) -> None:
        self._facts = facts
        self.last_observed: Any = None
        self._first = self._run = -expected
        self._replays = 0
        self._recent: deque[Any] = deque(maxlen=_CERTAIN_RUN)
        self._reason: Reason | None = None
        self.is_certain = False

    def reset(self) -> None:
        self._run, self.is_certain = self._first, False

    def forget_reason(self) -> None:
        self._reason = None

    def note(self, key: Any, replays: int) -> bool:
        """Count a new signature. True once the run is long enough to report."""
        if replays != self._replays:
            self._replays = replays
            self.reset()
        self._run += 1
        self._recent.append(key)
        if self._run < _SUSPICIOUS_RUN:
            return False
        if not self.is_certain:
            changed = [new for old, new in zip(self._recent[-2][0], key[0], strict=False) if old != new]
            one_off = any(token[0] is NUMBER or token[0] is STATE or token[0] is METHOD for token in changed)
            self.is_certain = one_off or self._run >= _CERTAIN_RUN
        return True

    def reason(self) -> Reason:
        return self._reason or self._explain(self._recent[-2], self._recent[-1], is_full=False)

    def crowding(self, is_full: bool, key: Any) -> Reason:
        """The reason for when signatures do repeat, but too briefly to pay for their captures."""
        return self._reason or self._explain(self.last_observed, key, is_full)

    def _explain(self, old: Any, new: Any, is_full: bool) -> Reason:
        change = nearest_difference(self._facts(new), [self._facts(old)]) if new != old else "so does its state"
        kind, message = "changing_signature", f"its signature keeps changing: {change}"
        if is_full:
            kind, message = "too_many_graphs", f"it needs more graphs than max_graphs allows, as {message}"
        self._reason = reason_here(kind, message, _proposal(list(map(self._facts, self._recent))))
        return self._reason


def _proposal(calls: Sequence[Facts]) -> str | None:
    """The `buckets=` or `dynamic=` for these calls. Only whole arguments and items of a dict argument can be named."""
    if not calls:
        return None
    varying = {
        fact: values
        for fact in calls[-1]
        if len(set(values := [call.get(fact, calls[-1][fact]) for call in calls])) > 1
    }
    numbers = tuple(
        name for name, values in varying.items() if name.isidentifier() and all(map(_NUMBER.fullmatch, values))
    )
    shapes = {
        fact.removesuffix(" shape"): list(map(ast.literal_eval, values))
        for fact, values in varying.items()
        if re.fullmatch(r"\w+((\.data)?\['\w+'\])? shape", fact)
    }
    options = [_buckets(shapes), f"dynamic={numbers!r}" if numbers else None]
    return f"Give graphed {' and '.join(filter(None, options))}." if any(options) else None


def _buckets(shapes: dict[str, list[tuple[int, ...]]]) -> str | None:
    names: dict[tuple[int, ...], str] = {}  # dimensions that change in step are one
    inputs: dict[str, object] = {}
    specs = []
    for path, seen in shapes.items():
        if len({len(shape) for shape in seen}) > 1:
            return None
        words = []
        for axis, sizes in enumerate(zip(*seen, strict=True)):
            if len(set(sizes)) > 1 and sizes not in names:
                usual = "seq" if axis else "batch"
                names[sizes] = f"size{len(names) + 1}" if usual in names.values() else usual
            words.append(names.get(sizes, "_"))
        specs.append(" ".join(words))
        argument, *key = re.findall(r"^\w+|(?<=')\w+(?=')", path)
        inputs[argument] = {**inputs.get(argument, {}), key[0]: specs[-1]} if key else specs[-1]  # type: ignore[dict-item]
    if not names:
        return None
    ladders = {name: _ladder(min(seen), max(seen)) for seen, name in names.items()}
    outputs = re.sub(r"( _)*$", " ...", specs[0], count=1)
    return f"buckets=graphreplay.Buckets({ladders!r}, {inputs!r}, {outputs!r}), with the result's own dimensions last"


def _ladder(smallest: int, largest: int) -> tuple[int, ...]:
    """With one size to spare, since few calls have been seen."""
    powers = range((max(smallest, 1) - 1).bit_length(), (largest - 1).bit_length() + 2)
    return tuple(1 << power for power in powers)[-_MOST_SIZES:]
