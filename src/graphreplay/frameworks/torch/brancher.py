"""The copies around a conditional node, which leave its results in one place whichever way it goes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.resizing import dense_copy

Tensors = list[torch.Tensor]


class ConditionalNode(NamedTuple):
    # The block's ops go into the body with this index.
    body: Callable[[int], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    # Called at the end of a loop's body, with the flag that says whether to go on.
    again: Callable[[torch.Tensor], None] = lambda flag: None


class TensorBrancher:
    device: torch.device

    def open_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> ConditionalNode:
        """The choice is a bool or an int32. With no `branches`, the node is a loop."""
        raise NotImplementedError

    def check_values(self, values: Tensors) -> None:
        """These go into a node, or come out of a body."""

    def check_round(self, buffers: Tensors, values: Tensors) -> None:
        """A loop's body has turned the buffers into these values."""

    def keep_results(self, buffers: Tensors) -> None:
        """This body made them, but every body fills them."""

    def is_on_device(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device == self.device

    def switch(self, choice: Any, is_test: bool, branches: Sequence[Callable[[], Tensors]]) -> Tensors:
        choice = choice.bool() if is_test else choice.long().clamp(0, len(branches) - 1).int()
        node = self.open_node(choice, len(branches), None)
        buffers: Tensors = []
        for index, branch in enumerate(branches):
            with _inside(node, index):
                self.check_values(values := branch())
                if index:
                    _write(buffers, values)
                else:
                    self.keep_results(buffers := list(map(dense_copy, values)))
        return buffers

    def loop(
        self, flag: Any, carry: Tensors, body: Callable[..., Tensors], test: Callable[..., Any], limit: int | None
    ) -> Tensors:
        self.check_values(carry)
        buffers = list(map(dense_copy, carry))
        node = self.open_node(flag.bool(), None, limit)
        with _inside(node, 0):
            self.check_values(values := body(buffers))
            self.check_round(buffers, values)
            own = set(map(private.storage_id, buffers))
            moved = [(buffer, value) for buffer, value in zip(buffers, values, strict=True) if value is not buffer]
            # One copy could overwrite what a later one reads.
            sources = [value.clone() if private.storage_id(value) in own else value for _, value in moved]
            _write([buffer for buffer, _ in moved], sources)
            node.again(test(buffers).bool())
        return buffers


@contextlib.contextmanager
def _inside(node: ConditionalNode, index: int) -> Iterator[None]:
    with node.body(index):
        try:
            yield
        finally:
            # A cast that was cached in this body holds nothing when the body is skipped.
            torch.clear_autocast_cache()


def _write(buffers: Tensors, values: Tensors) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value)
