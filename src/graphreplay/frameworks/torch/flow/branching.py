"""What a capture allows in the bodies of conditional nodes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graphreplay.backend import Retry
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.capture import Capture
from graphreplay.frameworks.torch.flow.aliases import Aliases
from graphreplay.frameworks.torch.flow.brancher import Brancher, Node, Tensors
from graphreplay.frameworks.torch.tracing import Step

IN_BODY = "in a body of cond, switch or while_loop"


class Branching(Capture, Brancher):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.open_bodies = 0
        self._aliases = Aliases(self.fresh)
        self._is_own_write = False
        self._results: set[int] = set()  # of the body that has just returned

    def add_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> Node:
        raise NotImplementedError

    def open_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> Node:
        if self.open_bodies == self.hints.depth:
            self.hints.depth += 1
            raise Retry(self.hints)
        self._note_choice(choice)
        with self.suspended():
            return _CheckedNode(self, self.add_node(choice, branches, limit), repeats=branches is None)

    def close_loop(self, node: Node, flag: torch.Tensor) -> None:
        self._note_choice(flag)
        with self.suspended():
            node.again(flag)

    def _note_choice(self, choice: torch.Tensor) -> None:
        self.note_used([choice])
        self.check_aliases([choice])

    @contextlib.contextmanager
    def inside(self, node: Node, index: int, repeats: bool) -> Iterator[None]:
        with node.body(index):
            self._aliases.enter()
            self.open_bodies += 1
            yield
            self.open_bodies -= 1
            if problem := self._aliases.leave(self._results, repeats):
                self.refuse("conditional", problem)

    def note_results(self, buffers: Tensors, values: Tensors, are_returned: bool = True) -> None:
        if any(each.requires_grad and (each.grad_fn or torch.is_grad_enabled()) for each in values):
            self.refuse("gradients", "a tensor that goes through cond, switch or while_loop needs a gradient")
        if not all(map(self.is_on_device, values)):
            self.refuse("cpu_tensor", "a tensor that goes through cond, switch or while_loop is on another device")
        storages = list(map(private.storage_id, buffers))
        self._aliases.join(storages, list(map(private.storage_id, values)), are_returned)
        self._results = set(storages)

    @contextlib.contextmanager
    def own_writes(self) -> Iterator[None]:
        self._is_own_write = True
        yield
        self._is_own_write = False

    def check_aliases(self, used: Sequence[torch.Tensor], written: Sequence[torch.Tensor] = ()) -> None:
        if problem := self._aliases.check(set(map(private.storage_id, used)), set(map(private.storage_id, written))):
            self.refuse("conditional", problem)

    def note_made(self, tensors: list[torch.Tensor]) -> None:
        super().note_made(tensors)
        if self.hints.depth:
            self._aliases.note_made(map(private.storage_id, tensors))

    def perform(self, step: Step) -> Any:
        if self.hints.depth and step.op.name != "lift_fresh":
            if self._is_own_write:
                self.check_aliases(step.tensors[len(step.written) :])
            else:
                self.check_aliases(step.tensors, step.written)
            if self.open_bodies and step.op.draws(step.args, step.kwargs):
                self.refuse("conditional", f"it draws random numbers with {step.op.name} {IN_BODY}")
            if self.open_bodies and step.op.is_collective:
                self.refuse("collective", f"it communicates with {step.op.name} {IN_BODY}")
            if (
                self.open_bodies
                and step.op.changes_metadata
                and not self._aliases.is_local(private.storage_id(step.args[0]))
            ):
                self.refuse("conditional", f"{step.op.name} reshapes an older tensor {IN_BODY}")
        return super().perform(step)


class _CheckedNode:
    def __init__(self, capture: Branching, node: Node, repeats: bool) -> None:
        self._capture, self._node, self._repeats = capture, node, repeats

    def body(self, index: int) -> contextlib.AbstractContextManager[object]:
        return self._capture.inside(self._node, index, self._repeats)

    def again(self, flag: torch.Tensor) -> None:
        self._capture.close_loop(self._node, flag)
