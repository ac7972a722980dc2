"""The way from a finished capture to a program, on a GPU or in rehearsal."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from graphreplay.backend import Retry
from graphreplay.frameworks.torch import attention, private, private_settings
from graphreplay.frameworks.torch.arrays import is_dense, tolerance_of
from graphreplay.frameworks.torch.extents import storage_span
from graphreplay.frameworks.torch.flow.cutting import Cutting
from graphreplay.frameworks.torch.outputs import Maker
from graphreplay.frameworks.torch.program import Executable, Plan
from graphreplay.frameworks.torch.results import plan_outputs
from graphreplay.frameworks.torch.tracing import default_generator
from graphreplay.frameworks.torch.training.retained import Exclusive
from graphreplay.ir.spans import Region, Span
from graphreplay.reasons import Refusal, reason_among, stack_places


class Recording(Cutting):
    other_state: Sequence[Span] = ()  # outside arrays that are no tensors

    def plan(self) -> Plan:
        raise NotImplementedError

    def improve(
        self, plan: Plan, outputs: Sequence[Any], copies: dict[int, Maker], state: list[Any], written: list[Any]
    ) -> Plan:
        """Apply the passes. The graph may use the outside storages in `state`, and writes the `written` tensors."""
        raise NotImplementedError

    def is_idle(self) -> bool:
        """A backward pass that only hands its gradient on is nobody's mistake."""
        return self.device is None and not self._autograd.is_backward

    def has_unseen_writes(self) -> bool:
        """Whether kernels were launched that no op accounts for. They may write anything."""
        return False

    def is_pooled(self, storage: Any) -> bool:
        """Whether its memory stays the graph's after it is freed."""
        return False

    def is_another_name(self, tensor: torch.Tensor) -> bool:
        """Whether it is on guarded memory, but came by way of another library, and so has a storage of its own."""
        return False

    def around_backward(self) -> Exclusive:
        """Gives the context for a backward pass through this capture's own autograd graph."""
        return contextlib.nullcontext

    def finish(
        self, outputs: Sequence[Any], lasting: Sequence[bool], reached: Sequence[Any], gradients: set[int]
    ) -> Executable:
        self.check_handed_out(outputs, "returns or stores")
        self.check_not_left_behind(outputs)
        around = self.around_backward()
        if self.has_attention_seeds:
            around = functools.partial(attention.backward_pass, around)
        outputs = [*outputs, *self._autograd.inspect(outputs, around)]
        if self.hidden_seeds is not None and self.hints.draws and (self._autograd.retained or self.break_count):
            self.decline(self.hidden_seeds)
        self._check_generators(reached)
        if self.inputs.were_altered():
            self.refuse("tensor_metadata", "it changes the shape, storage or attributes of a tensor argument")
        # Inputs used in place are guarded by their address.
        tensors = [
            each for each in (*reached, *self.static_inputs, *self._buckets) if issubclass(type(each), torch.Tensor)
        ]
        state = [
            each
            for each in tensors
            if is_dense(each) and each.device == self.target and not self._is_static_input(each)
        ]
        self._check_outside(outputs, {private.storage_id(each) for each in state})
        folding, unseen = self.folding, self.has_unseen_writes()
        # Python in a backward pass may write to a constant.
        can_fold = self.can_fold and not unseen and not self._autograd.backward_runs_python
        if folding is not None and folding.folded and (folding.spoiled or not can_fold):
            self.hints.can_fold = False
            raise Retry(self.hints)

        plan, members, storages = self.plan(), self.inputs.members, _storages_of(state)
        changed = [each for each in state if private.storage_id(each) in self.written_storages]
        plan.written_outside = list(filter(self._counts_write, changed))
        changed_inputs = [index for storage in self.written_storages for index in members.get(storage, ())]
        plan.written_inputs = [index for index in changed_inputs if self._counts_write(self.static_inputs[index])]
        writable = storages if unseen else _storages_of(changed)
        if self._autograd.retained is not None:
            # The backward pass reads the graph's own buffers.
            lasting, plan.can_rebind = [True] * len(outputs), False
        elif not (unseen or self.uses_foreign_code or self.runs_compiled_code):
            self.inputs.keep_only(self._used_inputs | set(map(private.storage_id, outputs)))
        self.inputs.plan(
            set(members) if unseen else self.written_storages,
            # With control flow, a replay may skip the op that overwrites an argument.
            set() if self.break_count or self.hints.depth else self.overwritten_inputs,
            Region([*map(storage_span, storages), *self.other_state]),
            Region([*map(storage_span, writable), *self.other_state]),
        )
        if folding is not None and folding.folded:
            plan.passes.append(f"folded: {folding.folded} ops on constants run once")
            # The caller may write to a borrowed result.
            lasting = [keep or folding.is_constant(output) for keep, output in zip(lasting, outputs, strict=True)]
            self.kept.append(folding.used)
        if self.break_count or (unseen and self.inputs.written):
            # A borrowed result can come back as an argument, and be read again after a cut or be copied back.
            lasting = [True] * len(outputs)
        copies = plan_outputs(plan, outputs, lasting, gradients, self.inputs, self.fresh)
        if self.only_dense_math and not (self.uses_foreign_code or unseen):
            plan.unused_settings = private_settings.LAYER_SETTINGS
        if not self._autograd.runs_backward:
            plan.unused_settings |= {"anomaly detection"}
        plan.draws, plan.needs_warm_up = self.draws, unseen or self.uses_foreign_code or self.runs_compiled_code
        plan.is_pure = not (
            changed or changed_inputs or unseen or self.draws or self.communicates or self.uses_foreign_code
        )
        plan.tolerance = max(plan.tolerance, tolerance_of(self.dtypes))
        plan.conditions |= self.settings.conditions()
        plan.has_flow = bool(self.break_count or self.hints.depth)
        plan.keep_alive += [self.inputs, storages, self.kept]
        # Results that are copied out leave their place in the pool to later captures.
        plan.keep_alive += [each for each in _storages_of(outputs) if not self.is_pooled(each)]
        older = set(map(private.storage_id, state))
        if self.optimize and plan.nodes and self.inputs.accepts(self.arrays):
            written = [each for each in self._written_views.values() if private.storage_id(each) in older]
            plan = self.improve(plan, outputs, copies, storages, written)
        breaks = self.cut_plan(plan, outputs)
        executable = Executable(plan, self.inputs)
        if breaks is not None:
            executable.run, executable.breaks = breaks.around(executable.run), breaks
        self._autograd.attach(executable, outputs, older)
        return executable

    def _counts_write(self, tensor: torch.Tensor) -> bool:
        """Running statistics and writes through `.data` leave a tensor's version alone."""
        return torch.is_inference_mode_enabled() or self._versions.get(id(tensor)) != private.version_of(tensor)

    def _check_generators(self, reached: Sequence[Any]) -> None:
        known = [default_generator(self.target), *(each for each in reached if type(each) is torch.Generator)]
        if not all(any(private.same_generator(used, each) for each in known) for used in self.generators):
            self.refuse("generator_state", "it draws from a generator that it makes, or that no guard can see")

    def _is_static_input(self, tensor: torch.Tensor) -> bool:
        return private.storage_id(tensor) in self.inputs.members

    def _check_outside(self, outputs: Sequence[torch.Tensor], guarded: set[int]) -> None:
        used = {private.storage_id(each): (each, stack_places(sys._getframe())) for each in outputs} | self.outside
        unknown = {
            storage: use
            for storage, use in used.items()
            if storage not in guarded and storage not in self.fresh and storage not in self.inputs.members
            if use[0].numel() and not self.is_another_name(use[0])
        }
        for storage, (tensor, places) in unknown.items():
            # The call allocated it without an op.
            if self.is_pooled(tensor.untyped_storage()):
                self.fresh.add(storage)
            else:
                message = f"it uses a tensor of shape {tuple(tensor.shape)} that is kept where no guard can see it"
                raise Refusal(reason_among("unreachable_tensor", message, places))


def _storages_of(tensors: Sequence[torch.Tensor]) -> list[Any]:
    return list({private.storage_id(each): each.untyped_storage() for each in tensors}.values())
