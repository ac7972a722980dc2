"""The decorator's options, checked when it is applied."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from graphreplay.errors import InputError
from graphreplay.function.serving.buckets import Buckets, count_of
from graphreplay.graph.pool import Pool
from graphreplay.runtime.hints import Optimize

BACKENDS = ("auto", "cuda", "rehearsal", "off")
_USUAL_BUCKETS = 16


@dataclass(frozen=True)
class Options:
    warmup: int = 2
    strict: bool = False
    max_graphs: int = 64
    key: Callable[..., Hashable] | None = None
    outputs: str = "fresh"
    optimize: Optimize = True
    backend: str = "auto"
    dot_path: Path | None = None  # each new graph is written there
    buckets: Buckets | Literal["auto"] | None = None
    dynamic: tuple[str, ...] = ()
    pool: Pool | None = None

    def __post_init__(self) -> None:
        rules = {
            "warmup": (type(self.warmup) is int and self.warmup >= 0, "a whole number, 0 or more"),
            "strict": (type(self.strict) is bool, "True or False"),
            "max_graphs": (type(self.max_graphs) is int and self.max_graphs >= 1, "a whole number, 1 or more"),
            "key": (self.key is None or callable(self.key), "a function of the call's arguments, or None"),
            "outputs": (self.outputs in ("fresh", "borrowed"), "'fresh' or 'borrowed'"),
            "optimize": (
                type(self.optimize) in (bool, str) and self.optimize in (True, False, "fast"),
                "True, False or 'fast'",
            ),
            "buckets": (
                isinstance(self.buckets, Buckets | None) or (type(self.buckets) is str and self.buckets == "auto"),
                "'auto', a Buckets, or None",
            ),
            "dynamic": (
                isinstance(self.dynamic, tuple | list) and all(isinstance(each, str) for each in self.dynamic),
                "a tuple of the names of arguments",
            ),
            "pool": (self.pool is None or isinstance(self.pool, Pool), "a Pool, or None"),
            "backend": (self.backend in BACKENDS, f"one of {BACKENDS}"),
        }
        for name, (valid, expected) in rules.items():
            if not valid:
                raise InputError(f"{name} must be {expected}, not {getattr(self, name)!r}.")
        self.chosen_backend()

    def expected_graphs(self) -> int:
        """So many new signatures in a row are no sign of trouble."""
        if isinstance(self.buckets, Buckets):
            return count_of(self.buckets)
        return _USUAL_BUCKETS if self.buckets else 0

    def chosen_backend(self) -> str:
        if self.backend != "auto":
            return self.backend
        name = os.environ.get("GRAPHREPLAY_BACKEND") or "auto"
        if name not in BACKENDS:
            raise InputError(f"GRAPHREPLAY_BACKEND must be one of {BACKENDS}, not {name!r}.")
        return name


def hashable_key(key: Hashable, must: str) -> Hashable:
    try:
        hash(key)
    except TypeError:
        raise InputError(f"key must {must} hashable, such as a tuple, not {key!r}.") from None
    return key
