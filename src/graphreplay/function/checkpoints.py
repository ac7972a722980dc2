"""Activation checkpointing calls a function again during the backward pass, and expects it to save the same tensors."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from graphreplay.backend import Checkpoint
from graphreplay.function.report import Journal


class Checkpoints:
    """A replay saves other tensors than a plain call, so each recomputation goes the way that its first call went."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._replayed: weakref.WeakKeyDictionary[object, list[bool]] = weakref.WeakKeyDictionary()
        self._repeating: weakref.WeakKeyDictionary[object, Iterator[bool]] = weakref.WeakKeyDictionary()

    def call(self, checkpoint: Checkpoint, graphed: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        replayed = self._replayed.setdefault(checkpoint.region, [])
        if checkpoint.recomputation is not None:
            was_replayed = next(self._repeating.setdefault(checkpoint.recomputation, iter(replayed)), False)
            return graphed() if was_replayed else plain()
        before = self._journal.replays
        try:
            return graphed()
        finally:
            replayed.append(self._journal.replays > before)
