"""A plain call that takes over from a diverged graph.

Its Python starts from the top. Up to the graph break, each op only hands back what the graph has computed.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from graphreplay.errors import GraphError
from graphreplay.frameworks.torch import attention, private
from graphreplay.frameworks.torch.ambient import is_recording, this_thread, without_cached_casts
from graphreplay.frameworks.torch.brancher import ConditionalNode, TensorBrancher
from graphreplay.frameworks.torch.interpreter import tensor_on
from graphreplay.frameworks.torch.ops import Step
from graphreplay.frameworks.torch.tracer import OpTracer
from graphreplay.ir.program import Break, Op, View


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

    def _next(self, target: Any) -> Op | Break:
        if self._ahead[-1].target != target:
            raise self._strayed(target)
        instruction: Op | Break = self._ahead.pop()
        if not self._ahead:
            self._catch_up()
        return instruction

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
        instruction = self._next(step.overload)
        if isinstance(instruction, Break):
            return instruction.results if self.is_behind else self._progress.value
        # These do no device work. The second kind only gives its arguments other names.
        if instruction.is_on_host or (_leaves(instruction.results) and not (instruction.makes or instruction.writes)):
            return step.run()
        given = list(zip(_leaves([instruction.args, list(instruction.kwargs.values())]), step.tensors, strict=True))
        result = self._result(instruction, instruction.results, given)
        return attention.as_plain(result) if step.op.name in attention.FORWARD and step.draws else result

    def pass_call(self) -> list[Any] | None:
        instruction = self._next(None)
        with self.suspended():
            return self._result(instruction, instruction.results, []) if self.is_behind else None

    def _result(self, instruction: Op | Break, recorded: Any, given: list[tuple[Any, torch.Tensor]]) -> Any:
        if type(recorded) in (list, tuple):
            return type(recorded)(self._result(instruction, each, given) for each in recorded)
        if type(recorded) is not View:
            return recorded.clone() if isinstance(recorded, torch.Tensor) else recorded
        if recorded.buffer in instruction.makes:
            # What was dead at the break is never read.
            memory = self._progress.values.get(recorded.buffer.number)
            if memory is None:
                memory = torch.empty(recorded.buffer.nbytes, dtype=torch.uint8, device=self.device)
            return tensor_on(memory.untyped_storage(), recorded)
        # One of the op's own tensors, which it may have resized.
        tensor = next(tensor for view, tensor in given if view is recorded)
        if tensor.shape != recorded.shape:
            tensor.resize_(recorded.shape).as_strided_(recorded.shape, recorded.strides)
        return tensor

    def open_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> ConditionalNode:
        return ConditionalNode()


def _leaves(values: Any) -> list[Any]:
    """What stands for each tensor among an op's arguments or results."""
    if type(values) in (list, tuple):
        return [leaf for each in values for leaf in _leaves(each)]
    return [values] if isinstance(values, View | torch.Tensor) else []
