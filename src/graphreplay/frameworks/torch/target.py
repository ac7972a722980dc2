"""What a capture records onto: a CUDA stream, or in rehearsal the CPU."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphreplay.backend import ignore
from graphreplay.frameworks.torch.brancher import ConditionalNode
from graphreplay.frameworks.torch.checks import Checks
from graphreplay.frameworks.torch.interception import Interceptor
from graphreplay.frameworks.torch.memory import TensorMemory
from graphreplay.frameworks.torch.ops import Step
from graphreplay.frameworks.torch.recorder import Recorder
from graphreplay.frameworks.torch.rewrites import Trials, rewrite
from graphreplay.frameworks.torch.training.autograd_graph import AroundBackward
from graphreplay.ir.program import Buffer, Cond, Program, While
from graphreplay.ir.spans import Region, Span
from graphreplay.reasons import Refusals
from graphreplay.runtime.executable import Executable, Launch
from graphreplay.runtime.external.external_capture import ExternalCapture
from graphreplay.runtime.external.libraries import ExternalLibraries
from graphreplay.runtime.hints import CaptureHints, CaptureRequest
from graphreplay.runtime.inputs import StaticInputs
from graphreplay.runtime.results import Results


@dataclass
class CaptureParts:
    """What all of one capture uses. None of it refers back to the capture, so that is freed once it is dropped."""

    device: torch.device
    request: CaptureRequest
    hints: CaptureHints  # what it was prepared for
    found: CaptureHints  # what it has met so far
    refuse: Refusals
    libraries: ExternalLibraries
    recorder: Recorder
    checks: Checks
    interceptor: Interceptor
    memory: TensorMemory


class CaptureTarget:
    external: ExternalCapture | None = None
    around_backward: AroundBackward = contextlib.nullcontext  # for a pass through this capture's own autograd graph

    def begin(self, exits: contextlib.ExitStack) -> None:
        raise NotImplementedError

    def admit(self, step: Step) -> bool:
        """Refuse an op that cannot be captured. False if it can just run, because it queues no device work."""
        raise NotImplementedError

    def record(self, step: Step) -> Any:
        """Capture the op, add it to the program, and return its result."""
        raise NotImplementedError

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the device, made now and outside the graph, which keeps it."""
        raise NotImplementedError

    def next_piece(self) -> None:
        """At a graph break."""

    def add_node(self, instruction: Cond | While, choice: torch.Tensor) -> ConditionalNode:
        raise NotImplementedError

    def ran_code_without_ops(self) -> bool:
        raise NotImplementedError

    def expect_foreign_code(self) -> None:
        raise NotImplementedError

    def before_compiled(self) -> None:
        self.expect_foreign_code()

    # For a target on which ops really run: giving static inputs their values, and a test of whether a read on the host
    # gives the value that it gave in warm-up, as the capture assumes.
    fill = note_guess = ignore
    # Events that are passed on from the tracer. A backward pass comes with the accumulators that it will reach.
    before_builtin = before_method = before_internal = before_backward = before_triton = ignore
    note_libraries = after_compiled = ignore
    # Before `finish`, it is given all guarded objects. After it, the executable.
    note_state = attach = ignore

    def explain(self, error: Exception) -> tuple[str, str] | None:
        return None

    def finish(self) -> "FinishedCapture":
        raise NotImplementedError


class FinishedCapture:
    """What a target holds once the call has ended."""

    def check(self, inputs: StaticInputs, is_idle: bool) -> None:
        """Refuse what only the finished graph shows. It `is_idle` if it should have run an op, and has not."""

    def has_foreign_work(self) -> bool:
        """Whether other libraries take part, so that the operands of its ops do not show all that it writes."""
        return False

    def find_writes(self, inputs: StaticInputs, state: Sequence[Span]) -> Region | None:
        """With foreign work: all the memory that it may write, if that can be told. `improve` uses what is found."""
        return None

    def is_accounted_for(self, tensor: torch.Tensor) -> bool:
        """For one that no op made and no guard has: whether it is on new memory, or on guarded memory after all."""
        return False

    def is_new(self, output: Any) -> bool:
        """For an output that no op made."""
        return False

    def obstacle_to_rewriting(self) -> str | None:
        """Why it can only load the program as it was recorded."""
        return None

    def node_count(self, program: Program) -> int:
        """As it was recorded."""
        raise NotImplementedError

    def rewritten(self, program: Program, passes: frozenset[str]) -> tuple[Program, list[str]]:
        """The same program if no pass changed it, and notes for the report."""
        return rewrite(program, passes, Trials())

    def require_checked(self, executable: Executable) -> None:
        """Asks for another capture if it rounds in other ways than the first graph, and no trial has compared them."""

    def fused_in_call(self, program: Program) -> tuple[Program, list[str]]:
        """For a program that cannot be rewritten. It may ask for another capture. With notes for the report."""
        return program, []

    def load(self, program: Program, storages: dict[Buffer, Any], is_rewritten: bool) -> list[Launch]:
        """Returns the launch of each piece. Afterwards the addresses in the program, and of its storages, are final."""
        raise NotImplementedError

    def executable(self, inputs: StaticInputs, results: Results, outputs: Sequence[Any]) -> Executable:
        """For the loaded program. It launches the last piece."""
        raise NotImplementedError

    def improve(self, executable: Executable, outputs: Sequence[Any], state: list[Any]) -> Executable:
        """Apply the passes that reorder and rebind. The graph may use the outside storages in `state`."""
        raise NotImplementedError
