"""Recording a call's ops against fixed CPU buffers."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from graphreplay.backend import NeedsWarmup
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.backups import Backups
from graphreplay.frameworks.torch.capturing import is_recording
from graphreplay.frameworks.torch.extents import collapsed
from graphreplay.frameworks.torch.flow.brancher import Node
from graphreplay.frameworks.torch.flow.cuts import Launch, Read
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.outputs import Gather, Maker
from graphreplay.frameworks.torch.program import Plan
from graphreplay.frameworks.torch.recording import Recording
from graphreplay.frameworks.torch.tracing import (
    Step,
    Tracer,
    called_by_trusted_code,
    is_extension_function,
)
from graphreplay.rehearsal.tapes import Tapes

private.report_capturing_when(is_recording)


class _Queue:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last_stream: int | None = 0

    def enter(self, stream: int) -> None:
        pass

    def leave(self, stream: int) -> None:
        pass


def _copy(destination: int, source: int, size: int, stream: int) -> None:
    ctypes.memmove(destination, source, size)


def _gatherer(pieces: list[tuple[int, int, int]]) -> Gather:
    def gather(destination: int, stream: int) -> None:
        for source, offset, size in pieces:
            ctypes.memmove(destination + offset, source, size)

    return gather


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """Only on the CPU does PyTorch read the indices to check them."""
    if num_classes < 0:
        return torch.nn.functional.one_hot(tensor)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


class RehearsalRecording(Recording):
    """Ops really run, since only that gives their shapes. What they write to older memory is put back."""

    def __init__(
        self,
        arrays: Sequence[torch.Tensor],
        pinned: set[int],
        reached: Sequence[torch.Tensor],
        hints: Tracer | None,
        optimize: bool,
    ) -> None:
        super().__init__(torch.device("cpu"), arrays, pinned, reached, hints, optimize)
        self.fill_static_inputs(self.static_inputs, arrays)
        self.copy = _copy
        self._backups = Backups()
        self._tapes = Tapes()
        self._guessed_wrong = self._rewrote_ops = False

    def fill_static_inputs(self, static_inputs: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
        for static_input, value in zip(static_inputs, values, strict=True):
            if static_input is not value:
                # Through `.data`, since a new version would count as the call's own write.
                collapsed(static_input.data).copy_(collapsed(value))

    def begin(self, exits: contextlib.ExitStack) -> None:
        exits.callback(self._backups.restore)

    def next_piece(self) -> Launch:
        return self._tapes.cut()

    def add_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> Node:
        return self._tapes.add_node(choice, branches, limit)

    def runs_code_without_ops(self) -> bool:
        return self._rewrote_ops or super().runs_code_without_ops()

    def note_guess(self, read: Read, value: Any) -> None:
        self._guessed_wrong |= read.outcome_of(read.run()) != read.outcome_of(value)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if (self._guessed_wrong or self._tapes.open_untaken) and isinstance(error[1], IndexError | RuntimeError):
            # The branch may be there to keep just these values away from that op.
            raise NeedsWarmup

    def expect_foreign_code(self) -> None:
        self.refuse("foreign_code", "it can call native code, which rehearsal cannot record")

    def before_builtin(self, builtin: Any, frame: FrameType) -> None:
        super().before_builtin(builtin, frame)
        if is_extension_function(builtin):
            self.expect_foreign_code()
        if builtin is torch.nn.functional.one_hot:
            self._rewrote_ops = True
            self.intercept(builtin, lambda function, args, kwargs: _one_hot(*args, **kwargs))

    def before_compiled(self, written: Sequence[Any]) -> None:
        self.expect_foreign_code()

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        super().before_method(tensor, name)
        if name == "cpu":
            self.before_host_read(tensor, "cpu()")
        elif name == "data_ptr" and not called_by_trusted_code():
            self.refuse("foreign_code", "it hands a tensor's address to other code, which rehearsal cannot record")

    def admit(self, step: Step) -> bool:
        self.refuse_host_dependence(step)
        wanted = step.kwargs.get("device")
        if not all(tensor.is_cpu for tensor in step.tensors) or (wanted is not None and wanted.type != "cpu"):
            self.refuse("several_devices", "it leaves the CPU, and rehearsal records only CPU tensors")
        if step.op.name.startswith("resize"):
            self._tapes.current.add_barrier(tuple)
        return step.op.name == "lift_fresh" or not (step.op.is_view or step.op.changes_metadata)

    def call_between(self, call: Callable[[], None]) -> None:
        self._tapes.current.add_barrier(call, "collective")

    def run_now(self, step: Step) -> Any:
        return step.run()

    def record(self, step: Step) -> Any:
        if step.op.name == "lift_fresh":
            self._tapes.current.add_literal(step.args[0])
            return step.run()
        if not self.host_memory.keys().isdisjoint(map(private.storage_id, step.tensors)):
            step = self.step(step.overload, self._as_of_now(step.args), step.kwargs)
        self._backups.save_for(step, self)
        result = self.run(step)
        if step.tensors or tensors_in([result]):
            self._tapes.current.add(step, result)
        return result

    def _as_of_now(self, value: Any) -> Any:
        """As on a GPU, an op gets the values that a host array has when it runs. The call may go on to change them."""
        if isinstance(value, list | tuple):
            return type(value)(map(self._as_of_now, value))
        is_shared = isinstance(value, torch.Tensor) and private.storage_id(value) in self.host_memory
        return value.clone() if is_shared else value

    def plan(self) -> Plan:
        if self.is_idle():
            self.refuse("no_gpu_work", "it runs no tensor op, so its graph would be empty")
        tapes, play = self._tapes, self._tapes.current.play
        plan = Plan(len(tapes), _Queue(), int, _copy, play, tapes.to_dot, [], tapes, _gatherer)
        plan.holdings, plan.picture = tapes.holdings, tapes.picture
        return plan

    def improve(
        self, plan: Plan, outputs: Sequence[Any], copies: dict[int, Maker], state: list[Any], written: list[Any]
    ) -> Plan:
        self._tapes.shuffle()
        plan.passes.append("rewired: each replay takes one of the allowed orders at random")
        return plan
