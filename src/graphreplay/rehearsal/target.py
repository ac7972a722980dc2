"""Recording a call's ops on the CPU."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_training
from graphreplay.frameworks.torch.ambient import is_recording
from graphreplay.frameworks.torch.backups import save_for
from graphreplay.frameworks.torch.brancher import ConditionalNode
from graphreplay.frameworks.torch.ops import Step, tensors_in
from graphreplay.frameworks.torch.target import CaptureParts, CaptureTarget, FinishedCapture
from graphreplay.frameworks.torch.tensors import collapsed, is_dense
from graphreplay.frameworks.torch.tracer import called_by_trusted_code, is_extension_function
from graphreplay.frameworks.torch.training import collectives
from graphreplay.graph.launch_queue import Queue
from graphreplay.ir.program import Break, Buffer, Cond, Program, While, walk
from graphreplay.reasons import Refusals
from graphreplay.rehearsal.player import Player
from graphreplay.runtime.backups import Backups
from graphreplay.runtime.executable import Executable, Launch
from graphreplay.runtime.hints import NeedsWarmup
from graphreplay.runtime.inputs import StaticInputs
from graphreplay.runtime.results import Results

private.report_capturing_when(is_recording)


class RehearsalTarget(CaptureTarget):
    """Ops really run, since only that gives their shapes. What they write to older memory is put back."""

    def __init__(self, parts: CaptureParts) -> None:
        self._parts, self._refuse = parts, parts.refuse
        self._backups = Backups()
        self._guessed_wrong = self._rewrote_ops = False
        self._open_untaken = 0  # bodies that are being recorded though this call would skip them

    def begin(self, exits: contextlib.ExitStack) -> None:
        exits.push(self._end)

    def _end(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        backups, self._backups = self._backups, Backups()
        backups.restore()
        if (self._guessed_wrong or self._open_untaken) and isinstance(error, IndexError | RuntimeError):
            # The branch may be there to keep just these values away from that op.
            raise NeedsWarmup

    def admit(self, step: Step) -> bool:
        self._parts.checks.host_dependence(step)
        wanted = step.kwargs.get("device")
        if not all(tensor.is_cpu for tensor in step.tensors) or (wanted is not None and wanted.type != "cpu"):
            self._refuse("several_devices", "it leaves the CPU, and rehearsal records only CPU tensors")
        if step.written and not step.written[0].dim() and private_training.counts_steps_on_host(sys._getframe()):
            self._refuse("cpu_tensor", "an optimizer counts its steps in a tensor that beside a GPU is on the CPU")
        return step.op.is_recorded

    def record(self, step: Step) -> Any:
        recorder = self._parts.recorder
        if step.op.name != "lift_fresh":
            save_for(self._backups, step, recorder.is_fresh)
        result = collectives.completed_result(step) if step.op.is_collective else step.run()
        if not all(map(is_dense, tensors_in([result]))):
            self._parts.checks.not_dense(step.op)
        recorder.add_op(step, result)
        return result

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        with private.untraced(), torch.inference_mode(False):
            return tensor.detach().clone()

    def add_node(self, instruction: Cond | While, choice: torch.Tensor) -> ConditionalNode:
        taken = int(choice) if isinstance(instruction, Cond) else int(choice) - 1

        @contextlib.contextmanager
        def body(index: int) -> Iterator[None]:
            self._open_untaken += index != taken
            yield
            self._open_untaken -= index != taken

        return ConditionalNode(body)

    def ran_code_without_ops(self) -> bool:
        return self._rewrote_ops

    def fill(self, static_inputs: Sequence[Any], values: Sequence[Any]) -> None:
        for static_input, value in zip(static_inputs, values, strict=True):
            if static_input is not value:
                # Through `.data`, since a new version would count as the call's own write.
                collapsed(static_input.data).copy_(collapsed(value))

    def note_guess(self, is_right: Callable[[], bool]) -> None:
        self._guessed_wrong |= not is_right()

    def expect_foreign_code(self) -> None:
        self._refuse("foreign_code", "it can call native code, which rehearsal cannot record")

    def before_builtin(self, builtin: Any) -> None:
        if is_extension_function(builtin):
            self.expect_foreign_code()
        if builtin is torch.nn.functional.one_hot:
            self._parts.interceptor.intercept(builtin, lambda function, args, kwargs: self._one_hot(*args, **kwargs))

    def _one_hot(self, tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
        """Only on the CPU does PyTorch read the indices to check them."""
        if num_classes < 0:
            return torch.nn.functional.one_hot(tensor)
        self._rewrote_ops = True
        return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        if name == "data_ptr" and not called_by_trusted_code():
            self._refuse("foreign_code", "it hands a tensor's address to other code, which rehearsal cannot record")

    def finish(self) -> FinishedCapture:
        return _FinishedRehearsal(self._refuse)


class _FinishedRehearsal(FinishedCapture):
    def __init__(self, refuse: Refusals) -> None:
        self._refuse = refuse

    def check(self, inputs: StaticInputs, is_idle: bool) -> None:
        if is_idle:
            self._refuse("no_gpu_work", "it runs no tensor op, so its graph would be empty")

    def node_count(self, program: Program) -> int:
        return sum(not isinstance(each, Break) and not each.is_on_host for each in walk(program.body))

    def load(self, program: Program, storages: dict[Buffer, Any], is_rewritten: bool) -> list[Launch]:
        self._program, self._player = program, Player(program, storages)
        self._pieces: list[Launch] = [functools.partial(self._player.play, each) for each in self._player.pieces]
        return self._pieces

    def executable(self, inputs: StaticInputs, results: Results, outputs: Sequence[Any]) -> Executable:
        player = self._player
        return Executable(
            *(self._program, inputs, Queue(), int, self._pieces[-1], player.node_count()),
            *(player.to_dot, player.picture, player.holdings),
            owner=player,
            keep_alive=[[each.untyped_storage() for each in outputs]],
            results=results,
        )

    def improve(self, executable: Executable, outputs: Sequence[Any], state: list[Any]) -> Executable:
        self._player.shuffle()
        executable.passes.append("rewired: each replay takes one of the allowed orders at random")
        return executable
