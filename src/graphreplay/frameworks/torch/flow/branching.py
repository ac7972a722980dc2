"""What a capture allows in the bodies of conditional nodes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from graphreplay.backend import Retry
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.capture import Capture
from graphreplay.frameworks.torch.flow.brancher import Brancher, Node, Tensors
from graphreplay.frameworks.torch.tracing import Step

IN_BODY = "in a body of cond, switch or while_loop"


class _Body(NamedTuple):
    """The ids of storages."""

    made: set[int]
    written: set[int]


class Branching(Capture, Brancher):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.open_bodies: list[_Body] = []
        self._left_behind: set[int] = set()  # by bodies, which a replay may skip

    def add_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> Node:
        raise NotImplementedError

    def open_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> Node:
        if len(self.open_bodies) == self.hints.depth:
            self.hints.depth += 1
            raise Retry(self.hints)
        self.note_used([choice])
        with self.suspended():
            return _CheckedNode(self, self.add_node(choice, branches, limit))

    def close_loop(self, node: Node, flag: torch.Tensor) -> None:
        self.note_used([flag])
        with self.suspended():
            node.again(flag)

    @contextlib.contextmanager
    def inside(self, node: Node, index: int) -> Iterator[None]:
        with node.body(index):
            self.open_bodies.append(_Body(set(), set()))
            yield
            self._left_behind |= self.open_bodies.pop().made

    def keep_results(self, buffers: Tensors) -> None:
        self.open_bodies[-1].made.difference_update(map(private.storage_id, buffers))

    def check_values(self, values: Tensors) -> None:
        if torch.is_grad_enabled() and any(each.requires_grad for each in values):
            self.refuse("gradients", "a tensor that goes through cond, switch or while_loop needs a gradient")
        if not all(map(self.is_on_device, values)):
            self.refuse("cpu_tensor", "a tensor that goes through cond, switch or while_loop is on another device")

    def check_round(self, buffers: Tensors, values: Tensors) -> None:
        """In a plain loop the next round gets these values themselves, where the graph has copies."""
        made, written = self.open_bodies[-1]
        own, storages = set(map(private.storage_id, buffers)), list(map(private.storage_id, values))
        shared = {each for each in storages if storages.count(each) > 1 or not (each in made or each in own)}
        if shared and written & (own | (shared - made)):
            self.refuse("conditional", "the body of a while_loop writes in place to a carry that has another name")

    def note_used(self, tensors: Sequence[torch.Tensor]) -> None:
        super().note_used(tensors)
        self.check_not_left_behind(tensors)

    def check_not_left_behind(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._left_behind and not self._left_behind.isdisjoint(map(private.storage_id, tensors)):
            self.refuse("conditional", f"it uses a tensor that was made {IN_BODY}, but not returned")

    def note_made(self, tensors: list[torch.Tensor]) -> None:
        super().note_made(tensors)
        if self.hints.depth:
            self._left_behind.difference_update(storages := list(map(private.storage_id, tensors)))
            for body in self.open_bodies:
                body.made.update(storages)

    def perform(self, step: Step) -> Any:
        if self.open_bodies:
            if step.op.draws(step.args, step.kwargs):
                self.refuse("conditional", f"it draws random numbers with {step.op.name} {IN_BODY}")
            if step.op.is_collective:
                self.refuse("collective", f"it communicates with {step.op.name} {IN_BODY}")
            if step.op.changes_metadata and private.storage_id(step.args[0]) not in self.open_bodies[-1].made:
                self.refuse("conditional", f"{step.op.name} reshapes an older tensor {IN_BODY}")
            for body in self.open_bodies:
                body.written.update(map(private.storage_id, step.written))
        return super().perform(step)


class _CheckedNode:
    def __init__(self, capture: Branching, node: Node) -> None:
        self._capture, self._node = capture, node

    def body(self, index: int) -> contextlib.AbstractContextManager[object]:
        return self._capture.inside(self._node, index)

    def again(self, flag: torch.Tensor) -> None:
        self._capture.close_loop(self._node, flag)
