"""A plain call that takes over from a diverged graph.

Its Python starts from the top. Up to the graph break, each op only hands back what the graph has computed.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from graphreplay.errors import GraphError
from graphreplay.frameworks.torch import attention, private
from graphreplay.frameworks.torch.ambient import is_recording, this_thread, without_cached_casts
from graphreplay.frameworks.torch.brancher import ConditionalNode, TensorBrancher
from graphreplay.frameworks.torch.interpreter import results_without_running, tensor_leaves, tensor_on
from graphreplay.frameworks.torch.ops import Step
from graphreplay.frameworks.torch.tracer import OpTracer
from graphreplay.ir.program import HOST_STAGE, Break, Buffer, Op, Read


@dataclass
class Progress:
    """How far a diverged graph got."""

    device: torch.device
    done: list[Any]  # its ops and breaks, with the break at which it stopped
    value: Any  # that was read there
    fingerprint: int
    caches_casts: bool
    values: dict[int, torch.Tensor]  # copies of the temporaries that were alive there, by their numbers


class ResumedCall(OpTracer, TensorBrancher):
    def __init__(self, progress: Progress) -> None:
        super().__init__(progress.device.type)
        self.device, self._progress, self._ahead = progress.device, progress, progress.done[::-1]
        self.is_behind, self.has_strayed = True, False

    def begin(self, exits: contextlib.ExitStack) -> None:
        # The code must take the same turns as it did in the capture.
        private.report_capturing_when(is_recording)
        torch.clear_autocast_cache()
        super().begin(exits)
        exits.enter_context(private.visible_literals())
        if not self._progress.caches_casts:
            exits.enter_context(without_cached_casts())
        exits.callback(self._catch_up)
        this_thread.recording = True

    def __exit__(self, *error: Any) -> None:
        was_behind = self.is_behind
        super().__exit__(*error)
        if was_behind and error[0] is None:
            raise self._strayed("the end of the call")

    def _catch_up(self) -> None:
        self.is_behind = this_thread.recording = False
        self._progress.values.clear()

    @contextlib.contextmanager
    def _next(self, target: Any) -> Iterator[Op | Break]:
        if self._ahead[-1].target != target:
            raise self._strayed(target)
        try:
            yield self._ahead.pop()
        finally:
            # The plain call has no op for these.
            while self._ahead and self._ahead[-1].target is HOST_STAGE:
                self._ahead.pop()
            if not self._ahead:
                self._catch_up()

    def _strayed(self, found: object) -> GraphError:
        self.has_strayed = True
        return GraphError(
            f"A graphed call took a new branch, but its Python then came to {found or 'an eager call'} where its "
            f"capture had {self._ahead[-1].target or 'an eager call'}. Only its work before the branch has taken "
            "effect, and later calls run plainly. Give key= the state that no guard sees."
        )

    def execute(self, step: Step) -> Any:
        if not (self.is_behind and step.op.is_recorded):
            return step.run()
        with self._next(step.overload) as instruction:
            if isinstance(instruction, Break):
                return instruction.results if self._ahead else self._progress.value
            if isinstance(instruction, Read):
                (view,) = instruction.operands
                return step.overload(tensor_on(self._memory(view.buffer), view), *step.args[1:], **step.kwargs)
            # These do no device work. The second kind only gives its arguments other names.
            if instruction.is_on_host or (
                tensor_leaves(instruction.results) and not (instruction.makes or instruction.writes)
            ):
                return step.run()
            result = results_without_running(instruction, step.tensors, self._memory)
        return attention.as_plain(result) if step.op.name in attention.FORWARD and step.draws else result

    def pass_call(self) -> list[Any] | None:
        with self._next(None) as instruction, self.suspended():
            return results_without_running(instruction, None, self._memory) if self._ahead else None

    def _memory(self, buffer: Buffer) -> Any:
        """What was dead at the break is never read."""
        values = self._progress.values.get(buffer.number)
        return torch.UntypedStorage(buffer.nbytes, device=self.device) if values is None else values.untyped_storage()

    def open_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> ConditionalNode:
        return ConditionalNode()
