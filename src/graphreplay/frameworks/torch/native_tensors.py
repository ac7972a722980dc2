"""Tensors that PyTorch's C++ makes or holds where no guard sees: TorchScript's constants, and cuDNN's dropout state."""

import contextlib
import weakref
from collections.abc import Callable, Sequence

import torch

from graphreplay.frameworks.torch import private, recurrent
from graphreplay.frameworks.torch.ops import Step, tensors_in
from graphreplay.frameworks.torch.target import CaptureParts
from graphreplay.frameworks.torch.tensors import has_memory
from graphreplay.frameworks.torch.tracer import default_generator
from graphreplay.ir.program import Buffer, Kind
from graphreplay.reasons import reason_here, refuse
from graphreplay.runtime.hints import NeedsWarmup

Test = Callable[[], bool]

_NO_WRITE = "Make that tensor with torch.full, or use an op that is not in place."


class NativeTensors:
    """Serves one capture."""

    def __init__(self, parts: CaptureParts) -> None:
        self._parts, self._recorder = parts, parts.recorder
        self._constants: list[torch.Tensor] = []  # which the graph reads in place
        self._literals: dict[Buffer, Callable[[], torch.Tensor | None]] = {}  # whose values it takes over
        self._blanks: set[Buffer] = set()  # which TorchScript has made, and no op has used
        self._dropout_state: torch.Tensor | None = None
        self._is_in_layer = self._took_seed = self._makes_blank = False

    def begin(self, exits: contextlib.ExitStack) -> None:
        """Before the target begins."""
        exits.callback(self._return_seed)

    def _return_seed(self) -> None:
        if self._took_seed:
            # Setting its state tells the next layer with dropout to take a seed, as the one that was stopped had.
            generator = default_generator(self._parts.device)
            generator.set_state(generator.get_state())

    def note_builtin(self, name: str) -> None:
        self._is_in_layer = name in recurrent.LAYERS

    def before_op(self, step: Step) -> None:
        if self._is_in_layer and step.op.name == "random_":
            # The state that it is about to make would have no values.
            self._took_seed = True
            raise NeedsWarmup
        if (state := recurrent.dropout_state(step)) is not None:
            self._recorder.buffer_of(state)
            # With a version of its own, since cuDNN's writes are not counted.
            self._parts.checks.unguarded.append(state.data)
            if step.written:
                self._dropout_state = state
        self._note_unknown([each for each in step.tensors if self._recorder.find(each) is None])
        if self._blanks and not step.op.is_view:
            self._note_filled(step)
        self._makes_blank = step.op.name == "empty" and self._parts.device.type == "cpu" and private.is_in_torchscript()
        if self._literals and any(self._recorder.find(each) in self._literals for each in step.written):
            self._parts.refuse.add(reason_here("unreachable_tensor", "TorchScript writes to a literal", _NO_WRITE))

    def note_made(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._makes_blank:
            self._blanks.update(self._recorder.buffer_of(each) for each in tensors if each.numel())

    def _note_unknown(self, tensors: list[torch.Tensor]) -> None:
        parts, recorder = self._parts, self._recorder
        for tensor in filter(private.is_zero_tensor, tensors):
            recorder.buffer_of(tensor, Kind.HOST)
        tensors = [x for x in tensors if recorder.find(x) is None and private.storage_id(x) not in parts.checks.reached]
        if not (tensors and private.is_in_torchscript()):
            return
        reached = {private.storage_id(each) for each in tensors_in(parts.request.reached) if has_memory(each)}
        for tensor in (each for each in tensors if private.storage_id(each) not in reached):
            if tensor.is_cpu and (parts.device.type != "cpu" or not tensor.dim()):
                self._literals[recorder.buffer_of(tensor, Kind.HOST)] = weakref.ref(tensor)
            else:
                self._constants.append(tensor)

    def _note_filled(self, step: Step) -> None:
        """For `torch.tensor([...])`, TorchScript fills an empty tensor with no op. Only rehearsal records that one."""
        if "self" not in step.op.written or step.op.is_seeded or step.op.name in ("fill_", "zero_", "copy_"):
            self._blanks.difference_update(map(self._recorder.buffer_of, step.written))
        for buffer in self._blanks.intersection(map(self._recorder.find, step.tensors)):
            self._blanks.remove(buffer)
            buffer.kind, self._literals[buffer] = Kind.HOST, lambda: None

    def finish(self) -> dict[str, Test]:
        """After the call. Adds them to its state, and returns the conditions for a replay."""
        if self._blanks:
            raise refuse("unreachable_tensor", "TorchScript makes a literal that no op uses", _NO_WRITE)
        # A literal that is gone was made by the call. Any other tensor must be one that TorchScript holds.
        literals = [tensor for each in self._literals.values() if (tensor := each()) is not None]
        constants = [each for each in self._constants if private.use_count(each) > 1]
        if any(private.use_count(each) == 1 for each in literals):
            raise refuse("unreachable_tensor", "it gives TorchScript a tensor that is kept where no guard can see it")
        self._parts.checks.unguarded += constants
        conditions = {}
        if literals or constants:
            conditions["a constant of TorchScript changed"] = _unchanged_test(literals, constants)
        if self._dropout_state is not None:
            conditions["cuDNN's dropout took a new seed"] = recurrent.dropout_test(self._dropout_state)
        return conditions


def _unchanged_test(literals: Sequence[torch.Tensor], constants: Sequence[torch.Tensor]) -> Test:
    """Tracing makes constants of the user's own tensors, which the user can go on to change."""
    in_place = [(each, each.detach()) for each in constants]
    copied = [(each, each.detach().clone()) for each in literals]

    def are_unchanged() -> bool:
        if not all(private.use_count(x) > 1 and x.is_set_to(alias) for x, alias in in_place):
            return False
        return all(private.use_count(x) > 1 and torch.equal(x, copy) for x, copy in copied)

    return are_unchanged
