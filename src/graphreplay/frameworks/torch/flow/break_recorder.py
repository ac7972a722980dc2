"""Breaking a capture where it reads a device value on the host, or calls an eager function."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ambient import Ambient, without_cached_casts
from graphreplay.frameworks.torch.checks import IN_BODY
from graphreplay.frameworks.torch.flow.break_runner import Action, BreakRunner, EagerCallPlan, HostRead
from graphreplay.frameworks.torch.flow.conditional_recorder import ConditionalRecorder
from graphreplay.frameworks.torch.ops import Step, frozen
from graphreplay.frameworks.torch.target import CaptureParts, CaptureTarget
from graphreplay.frameworks.torch.training.rules import AutogradRules
from graphreplay.ir.program import HOST_STAGE, Break, Buffer, View
from graphreplay.ir.source import CallSite, site_here, source_here, tests_truth
from graphreplay.reasons import reason_here, refuse
from graphreplay.runtime.executable import Executable, Launch
from graphreplay.runtime.hints import NeedsWarmup, Retry
from graphreplay.runtime.host.recorder import Origin
from graphreplay.runtime.inputs import StaticInputs

_MOST_BREAKS = 256
_NEVER_REPEATS = "the values that it reads on the host keep changing"
_STRAYS = "an eager function keeps returning new values or the call's own memory, or changing state that the call uses"


class BreakRecorder:
    """A capture runs nothing, so it follows the outcomes that the last warm-up call had."""

    def __init__(
        self, parts: CaptureParts, target: CaptureTarget, autograd: AutogradRules, conditionals: ConditionalRecorder
    ) -> None:
        self._parts, self._target, self._autograd, self._conditionals = parts, target, autograd, conditionals
        hints, self._recorder, self._refuse = parts.hints, parts.recorder, parts.refuse
        self._actions: list[Action] = []  # what the host does at each break
        self._read_counts: Counter[CallSite] = Counter()
        self._ambient = Ambient(parts.device.type) if hints.calls_eagerly else None
        # A call whose results need gradients is replayed with them off.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not hints.keeps_history):
            self._first_settings = self._ambient.read() if self._ambient else ()
        # Autocast caches the casts of leaves only, and a static input is a leaf where the argument may not be.
        self._caches_casts = not (hints.has_breaks and autograd.hides_history)
        self._copied: set[Buffer | None] = set()  # of which an eager function holds a copy
        self.communicates = False
        self._unlike_plain: tuple[str, Collection[Origin]] | None = None

    def begin(self, exits: contextlib.ExitStack) -> None:
        if not self._caches_casts:
            exits.enter_context(without_cached_casts())

    @property
    def count(self) -> int:
        return len(self._actions)

    def _obstacle(self) -> str | None:
        """A plain call that takes over must be able to skip all the work before the break."""
        found = self._parts.found
        if self._conditionals.open_bodies:
            return IN_BODY
        if found.uses_foreign_code or found.runs_compiled_code or self._target.ran_code_without_ops():
            return "after compiled or foreign kernels, where its graph cannot be cut"
        if self.communicates or self._parts.checks.parallel_modules:
            return "beside collectives, where its graph cannot be cut"
        if self._autograd.saving.outer_hooks or self._autograd.is_backward:
            return "in a checkpoint or a graphed backward pass, where its graph cannot be cut"
        if self.count == _MOST_BREAKS:
            return f"after {_MOST_BREAKS} other stops"
        if self._unlike_plain is None:
            return None
        what, origins = self._unlike_plain
        if origins:
            self._parts.request.host.give_up(origins, f"the graph breaks after the call has {what}")
        return f"after it has {what}, where its graph cannot be cut"

    def note_unlike_plain(self, what: str, origins: Collection[Origin] = ()) -> None:
        """From here on, the ops of a plain call that took over would not match, because of values from `origins`."""
        self._unlike_plain = self._unlike_plain or (what, origins)

    def before_op(self, step: Step) -> None:
        self.communicates |= step.op.is_collective
        if self._copied and not self._copied.isdisjoint(map(self._recorder.find, step.written)):
            message = f"{step.op.name} writes in place to a tensor that an eager function keeps or has returned"
            raise refuse("eager_call", message, "Use an op that is not in place, or clone() that tensor first.")

    def _prepare_read(self) -> None:
        if obstacle := self._obstacle():
            self._refuse("host_read", f"it reads a device value on the host {obstacle}")

    def _require_hint(self) -> None:
        if not self._parts.hints.has_breaks:
            self._parts.hints.has_breaks = True
            raise Retry

    def value_in_warmup(self, site: CallSite) -> list[Any]:
        """That of the next read at this place, or none."""
        seen = self._parts.hints.reads.get(site, [])[self._read_counts[site] :][:1]
        self._read_counts[site] += 1
        return seen

    def host_stage(self, outcome: Callable[[], Hashable], expected: Hashable) -> None:
        self._prepare_read()
        self._require_hint()
        self._target.note_guess(lambda: False)
        read = HostRead(reason_here("host_read", _NEVER_REPEATS), outcome, only_truth=False, is_stage=True)
        with private.untraced():
            instruction = self._add(HOST_STAGE, (), read)
        instruction.target, instruction.expected = HOST_STAGE, expected

    def read(self, step: Step) -> Any:
        checks = self._parts.checks
        site, tensor, reason = site_here(), step.tensors[0], reason_here("host_read", _NEVER_REPEATS)
        is_real = step.op.name == "_local_scalar_dense" and (tensor.is_floating_point() or tensor.is_complex())
        # Such numbers do not repeat.
        if is_real and not tests_truth(site):
            checks.host_dependence(step)
        self._prepare_read()
        if not (seen := self.value_in_warmup(site)) and self._parts.hints.device is None:
            raise NeedsWarmup
        if not seen:
            checks.host_dependence(step)
        self._require_hint()
        run = functools.partial(step.overload, *frozen(step.args), **step.kwargs)
        read = HostRead(reason, run, tests_truth(site))
        expected = read.outcome_of(seen[0])
        self._target.note_guess(lambda: read.outcome_of(read.run()) == expected)
        instruction = self._add(step.op.name, step.args, read)
        instruction.target, instruction.kwargs = step.overload, step.kwargs
        instruction.results, instruction.expected = seen[0], expected
        return seen[0]

    def prepare_call(self) -> None:
        hints = self._parts.hints
        if obstacle := self._obstacle():
            self._refuse("eager_call", f"it calls an eager function {obstacle}")
        if not hints.calls_eagerly:
            hints.has_breaks = hints.calls_eagerly = True
            raise Retry

    def call(self, given: Sequence[Any], examples: Sequence[Any], kept: Sequence[Any]) -> list[Any]:
        """Returns static inputs for the eager function's results. The tracer must be suspended."""
        assert self._ambient is not None
        recorder, checks = self._recorder, self._parts.checks
        checks.handed_out(given, "hands an eager function")
        checks.handed_out(examples, "gets from an eager function")
        if any(each.requires_grad for each in examples):
            self._refuse("gradients", "an eager function returns a tensor that needs a gradient")
        checks.note_used(given)
        results = StaticInputs(examples, set(), self._parts.memory)
        held = [
            (x.requires_grad, x.is_inference()) if recorder.is_fresh(x) else x.detach().requires_grad_(x.requires_grad)
            for x in given
        ]
        switched = self._ambient.switcher(self._first_settings)
        call = EagerCallPlan(reason_here("eager_call", _STRAYS), held, switched, results)
        instruction = self._add("eager call", tuple(given), call)
        self._target.fill(results.arrays, examples)
        returned = [each.detach() for each in results.arrays]
        instruction.makes, instruction.results = recorder.make(returned), recorder.convert(returned, {})
        self._copied.update(instruction.makes, (recorder.find(each) for each in kept if recorder.is_fresh(each)))
        return returned

    def _add(self, name: str, args: tuple[Any, ...], action: Action) -> Break:
        views, live = dict[int, View](), self._recorder.live()
        instruction = Break(name=name, source=source_here(), args=self._recorder.convert(args, views))
        instruction.live, instruction.addresses = tuple(x.whole() for x in live), tuple(x.address for x in live)
        instruction.reads = instruction.operands = (*views.values(), *instruction.live)
        self._target.next_piece()
        self._recorder.add(instruction)
        self._actions.append(action)
        return instruction

    def attach(self, executable: Executable, pieces: list[Launch]) -> None:
        """Prepares the executable, to launch in pieces if there are breaks."""
        host = self._parts.request.host.program
        if not self._actions:
            executable.launch = host.after_uploads(executable.launch)
            executable.prepare()
            return
        runner = BreakRunner(executable, pieces, self._actions, self._parts, self._caches_casts)
        executable.launch = host.after_uploads(runner.launch)
        executable.breaks, executable.kernel_seconds = runner, None
        executable.passes.append(f"cut into {len(pieces)} pieces")
        executable.run = runner.around(executable.prepare().run)
