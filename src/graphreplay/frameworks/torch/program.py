"""One replay: copy in, launch, copy out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.inputs import Copy, Inputs
from graphreplay.frameworks.torch.outputs import Maker


class Queue(Protocol):
    """Orders the launches of graphs that share memory."""

    @property
    def lock(self) -> AbstractContextManager[Any]: ...

    def enter(self, stream: int) -> None: ...

    def leave(self, stream: int) -> None: ...


@dataclass
class Launchable:
    """The device's side of a program."""

    nodes: int
    queue: Queue
    current_stream: Callable[[], int]
    copy: Copy
    launch: Callable[[int], None]
    keep_alive: list[object]  # freed only once the last launch has finished
    owner: object


class Program:
    def __init__(
        self,
        target: Launchable,
        inputs: Inputs,
        makers: list[Maker],
        output_count: int,
        written_inputs: list[int],
        written_outside: list[torch.Tensor],
    ) -> None:
        self._target, self._inputs, self._makers = target, inputs, makers
        self._no_results = [None] * output_count
        self._written_inputs, self._written_outside = written_inputs, written_outside
        self.nodes, self.picky, self.accepts = target.nodes, inputs.picky, inputs.accepts

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        target, inputs = self._target, self._inputs
        queue, stream = target.queue, target.current_stream()
        results = self._no_results.copy()
        with queue.lock:
            queue.enter(stream)
            try:
                inputs.load(arrays, target.copy, stream)
                target.launch(stream)
                if self.picky:
                    inputs.store(arrays, target.copy, stream)
                for make in self._makers:
                    make(results, arrays, stream)
            finally:
                queue.leave(stream)
        if self._written_inputs or self._written_outside:
            # Autograd relies on these counts to notice that a saved tensor was overwritten.
            private.increment_versions([*self._written_outside, *(arrays[index] for index in self._written_inputs)])
        return results
