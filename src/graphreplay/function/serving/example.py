"""A call that nobody is making: an example for `precapture`, or a trial of some padding."""

from collections.abc import Callable
from typing import Any

from graphreplay.function.cache.entries import CacheEntry
from graphreplay.function.values.signature import FlatArgs


class Example:
    is_example = True

    def __init__(self) -> None:
        self.graph: CacheEntry | None = None

    def plainly(self) -> None:
        pass

    def use(self, graph: CacheEntry, flat: FlatArgs, replay: Callable[[], Any]) -> None:
        self.graph = graph
