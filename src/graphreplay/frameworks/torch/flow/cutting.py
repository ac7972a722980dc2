"""Cutting a capture where it reads a device value, or calls an eager function."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from graphreplay.backend import NeedsWarmup, Retry
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ambient import Ambient, without_cached_casts
from graphreplay.frameworks.torch.extents import span_bytes
from graphreplay.frameworks.torch.flow import reads
from graphreplay.frameworks.torch.flow.branching import IN_BODY, Branching
from graphreplay.frameworks.torch.flow.cuts import Breaks, Call, Cut, Launch, Read
from graphreplay.frameworks.torch.flow.script import CALL, Script, is_scripted
from graphreplay.frameworks.torch.inputs import Copy, Inputs
from graphreplay.frameworks.torch.program import Plan
from graphreplay.frameworks.torch.results import Handout, plan_outputs
from graphreplay.frameworks.torch.tracing import Step, frozen
from graphreplay.frameworks.torch.training.differentiable import without_history
from graphreplay.reasons import FIXES, Reason, reason_here, refuse

_MOST_CUTS = 256
_NEVER_REPEATS = "the values that it reads on the host keep changing"
_STRAYS = "an eager function keeps returning new values or the call's own memory, or changing state that the call uses"


class Cutting(Branching):
    """A capture follows the outcomes that the watched call had."""

    copy: Copy

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._breaks: list[Cut] = []
        self._script = Script(self.target)
        self._read_counts: Counter[reads.Site] = Counter()
        self._ambient = Ambient(self.device_type) if self.hints.calls_eagerly else None
        # The program of a call whose results need gradients is run with them off.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.hints.keeps_history):
            self._first_settings = self._ambient.read() if self._ambient else ()
        # Autocast caches the casts of leaves only, and a stand-in is a leaf where the tensor itself may not be.
        self._caches_casts = not (self.hints.is_cut and self._autograd.stands_in_for_history)
        self._copied: set[int] = set()  # storages of which an eager function holds a copy
        self._used_later: set[int] = set()

    def __enter__(self) -> object:
        super().__enter__()
        if not self._caches_casts:
            self._exits.enter_context(without_cached_casts())
        return self

    @property
    def break_count(self) -> int:
        return len(self._breaks)

    def next_piece(self) -> Launch:
        """Returns the launch of the piece that ends here."""
        raise NotImplementedError

    def runs_code_without_ops(self) -> bool:
        return self.uses_foreign_code or self.runs_compiled_code

    def _obstacle(self) -> str | None:
        """A plain call that takes over must be able to skip all the work before the cut."""
        if self.open_bodies:
            return IN_BODY
        if self.runs_code_without_ops():
            return "after compiled or foreign kernels, where its graph cannot be cut"
        if self.communicates or self._parallel:
            return "beside collectives, where its graph cannot be cut"
        if self._autograd.saving.outer_hooks or self._autograd.is_backward:
            return "in a checkpoint or a graphed backward pass, where its graph cannot be cut"
        if len(self._breaks) == _MOST_CUTS:
            return f"after {_MOST_CUTS} other stops"
        return None

    def perform(self, step: Step) -> Any:
        if step.op.reads_on_host and reads.gives_a_value(step.op, step.tensors, self.device_type):
            return self._read(step)
        if not self.hints.is_cut:
            return super().perform(step)
        if self._copied and not self._copied.isdisjoint(map(private.storage_id, step.written)):
            message = f"{step.op.name} writes in place to a tensor that an eager function keeps or has returned"
            raise refuse("eager_call", message, "Use an op that is not in place, or clone() that tensor first.")
        result = super().perform(step)
        if is_scripted(step):
            self._script.add(step, result)
        return result

    def note_used(self, tensors: Sequence[torch.Tensor]) -> None:
        super().note_used(tensors)
        if self._breaks:
            self._used_later.update(map(private.storage_id, tensors))

    def note_made(self, tensors: list[torch.Tensor]) -> None:
        super().note_made(tensors)
        if self._copied:
            self._copied.difference_update(map(private.storage_id, tensors))

    def _read(self, step: Step) -> Any:
        site, tensor, reason = reads.site_here(), step.tensors[0], reason_here("host_read", _NEVER_REPEATS)
        is_real = step.op.name == "_local_scalar_dense" and (tensor.is_floating_point() or tensor.is_complex())
        # Such numbers do not repeat, and a library's own switch is a better cure than a cut.
        if (is_real and not reads.tests_truth(site)) or reason.fix != FIXES["host_read"]:
            self.refuse_host_dependence(step)
        if obstacle := self._obstacle():
            self.refuse("host_read", f"it reads a device value on the host {obstacle}")
        seen = self.hints.reads.get(site, [])[self._read_counts[site] :][:1]
        if not (seen or self._is_warm):
            raise NeedsWarmup
        if not seen:
            self.refuse_host_dependence(step)
        if not self.hints.is_cut:
            self.hints.is_cut = True
            raise Retry(self.hints)
        self._read_counts[site] += 1
        read = Read(functools.partial(step.overload, *frozen(step.args), **step.kwargs), reads.tests_truth(site))
        self.note_guess(read, seen[0])
        self._cut(read, read.outcome_of(seen[0]), reason)
        self._script.add_cut(step.overload, seen[0])
        return seen[0]

    def note_guess(self, read: Read, value: Any) -> None:
        """The capture goes on as if the read had given this value."""

    def _cut(self, what: Read | Call, outcome: Hashable, reason: Reason) -> None:
        script, alive = self._script, dict(self._script.alive())
        # Another outcome may need any of them.
        self._used_later.update(map(private.raw_storage_id, alive.values()))
        places = {number: (storage.data_ptr(), storage.nbytes()) for number, storage in alive.items()}
        self._breaks.append(
            Cut(self.next_piece(), what, outcome, reason, len(script.lines), script.fingerprint, places)
        )

    def prepare_break(self) -> None:
        if obstacle := self._obstacle():
            self.refuse("eager_call", f"it calls an eager function {obstacle}")
        if not self.hints.calls_eagerly:
            self.hints.is_cut = self.hints.calls_eagerly = True
            raise Retry(self.hints)

    def break_for_call(self, given: Sequence[Any], examples: Sequence[Any], kept: Sequence[Any]) -> list[Any]:
        assert self._ambient is not None
        with self.suspended():
            self.check_handed_out(given, "hands an eager function")
            self.check_handed_out(examples, "gets from an eager function")
            if any(each.requires_grad for each in examples):
                self.refuse("gradients", "an eager function returns a tensor that needs a gradient")
            self.note_used(given)
            handout = Handout(self.copy)
            plan_outputs(handout, given, [True] * len(given), set(), self.inputs, self.fresh)
            if tracked := [position for position, each in enumerate(given) if each.requires_grad]:
                handout.makers.append(without_history(tracked))
            returns = {
                (position, each.data_ptr(), size): private.storage_id(each)
                for position, each in enumerate(given)
                if private.storage_id(each) in self.fresh and (size := span_bytes(each))
            }
            results, switched = Inputs(examples, set(), self.target), self._ambient.switcher(self._first_settings)
            call = Call(handout.makers, len(given), switched, returns, results)
            self._cut(call, None, reason_here("eager_call", _STRAYS))
            self._used_later = call.used_later
            self.fill_static_inputs(results.static_inputs, examples)
            static_inputs = [each.detach() for each in results.static_inputs]
            self._script.add_cut(CALL, static_inputs)
            self.note_made(static_inputs)
            self._copied.update(set(map(private.storage_id, kept)) & self.fresh, results.members)
        return static_inputs

    def fill_static_inputs(self, static_inputs: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
        """For a capture whose ops really run."""

    def cut_plan(self, plan: Plan, outputs: Sequence[Any]) -> Breaks | None:
        """Once the inputs are planned."""
        if not self._breaks:
            return None
        self._used_later.update(map(private.storage_id, outputs))
        if self._autograd.retained is not None:
            self._used_later.update(self.fresh, self.inputs.members)
        breaks = Breaks(self._breaks, self._script.lines, plan, self.inputs, self.target, self._caches_casts)
        plan.launch, plan.kernel_seconds = breaks.launch, None
        plan.passes.append(f"cut into {len(self._breaks) + 1} pieces")
        return breaks
