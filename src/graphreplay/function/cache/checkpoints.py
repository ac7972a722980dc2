"""Remembers which graph each call in an activation checkpoint used, as its recomputation must use the same."""

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from graphreplay.backend import Checkpoint
from graphreplay.function.cache.entries import CacheEntry

# What a call went by: its graph, if it had one, and the tokens of its arguments.
_Route = tuple[CacheEntry | None, Any]


class Checkpoints:
    """A replay saves other tensors than a plain call, so each recomputation goes the way that its first call went."""

    def __init__(self) -> None:
        self._routes: weakref.WeakKeyDictionary[object, list[_Route]] = weakref.WeakKeyDictionary()
        self._repeating: weakref.WeakKeyDictionary[object, Iterator[_Route]] = weakref.WeakKeyDictionary()
        self.replayed: dict[int, CacheEntry | None] = {}  # set by a replay, for each thread that is in a first call

    def first_call(self, checkpoint: Checkpoint, tokens: Any, call: Callable[[], Any]) -> Any:
        self.replayed[threading.get_ident()] = None
        try:
            return call()
        finally:
            graph = self.replayed.pop(threading.get_ident(), None)
            self._routes.setdefault(checkpoint.region, []).append((graph, tokens))

    def graph_to_repeat(self, checkpoint: Checkpoint, tokens: Any) -> CacheEntry | None:
        routes = self._repeating.setdefault(checkpoint.recomputation, iter(self._routes.get(checkpoint.region, ())))
        graph, first_tokens = next(routes, (None, None))
        return graph if tokens == first_tokens else None
