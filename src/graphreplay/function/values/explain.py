"""Saying how one signature differs from another, and noticing when they never repeat."""

from collections import deque
from collections.abc import Callable
from typing import Any

from graphreplay.backend import Backend
from graphreplay.function.cache.entries import Function
from graphreplay.function.policy.proposals import proposal
from graphreplay.function.values.signature import (
    METHOD,
    NUMBER,
    STATE,
    argument_names,
    count_values,
    describe,
    differences,
)
from graphreplay.reasons import Reason, reason_here

Facts = dict[str, str]

_SETTING = "the setting "
# Shapes and whole numbers often come round again after a while. Floats and new objects rarely do.
_SUSPICIOUS_RUN, _CERTAIN_RUN = 8, 24


def facts_of_call(function: Function, key: Any, backend: Backend) -> Facts:
    tokens, keywords, ambient, user_key, phase_key = key
    names = argument_names(function, count_values(tokens) - len(keywords), keywords)
    facts = describe(tokens, names, backend.arrays)
    facts.update(
        (f"{_SETTING}'{name}'", str(value)) for name, value in zip(backend.ambient_names, ambient, strict=True)
    )
    facts[f"{_SETTING}key="] = repr(user_key)
    facts[f"{_SETTING}phase(key=)"] = repr(phase_key)
    return facts


def summary(facts: Facts) -> str:
    parts = [
        f"{path}: {facts[path + ' dtype']} {facts[path + ' shape']}" if text == "an array" else f"{path}={text}"
        for path, text in facts.items()
        if not path.startswith(_SETTING) and facts.get(path.rpartition(" ")[0]) != "an array"
    ]
    return ", ".join(parts[:8] + ["..."] * (len(parts) > 8)) or "no arguments"


def nearest_difference(facts: Facts, others: list[Facts]) -> str:
    if not others:
        return ""
    nearest = min(reversed(others), key=lambda other: len(other.items() ^ facts.items()))
    return "; ".join(differences(nearest, facts)[:3]) or _unseen_difference(facts)


def _unseen_difference(facts: Facts) -> str:
    """A new object can have the address of the one before it."""
    objects = [
        f"{path} is a new {text.split()[1]}"
        for path, text in facts.items()
        if text.startswith("the ") and " at 0x" in text
    ]
    return objects[0] if objects else "its keywords came in another order"


class NewSignatures:
    """Follows a run of calls that each bring a signature never seen before. `expected` many are no news."""

    def __init__(self, expected: int) -> None:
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

    def reason(self, facts: Callable[[Any], Facts]) -> Reason:
        if self._reason is None:
            change = nearest_difference(facts(self._recent[-1]), [facts(self._recent[-2])])
            self._reason = self._advised("changing_signature", f"its signature keeps changing: {change}", facts)
        return self._reason

    def _advised(self, kind: str, message: str, facts: Callable[[Any], Facts]) -> Reason:
        return reason_here(kind, message, proposal(list(map(facts, self._recent))))

    def crowding(self, is_full: bool, facts: Callable[[Any], Facts], key: Any) -> Reason:
        """The reason for when signatures do repeat, but too briefly to pay for their captures."""
        if self._reason is None:
            change = (
                nearest_difference(facts(key), [facts(self.last_observed)])
                if key != self.last_observed
                else "so does its state"
            )
            kind, problem = (
                ("too_many_graphs", "it needs more graphs than max_graphs allows, as its signature keeps changing")
                if is_full
                else ("changing_signature", "its signature keeps changing")
            )
            self._reason = self._advised(kind, f"{problem}: {change}", facts)
        return self._reason
