"""The two slow kinds of call: a plain one that is watched, and one that is captured."""

import contextlib
import dataclasses
import functools
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from graphreplay.backend import Backend, CaptureContext, NeedsWarmup, Recording, Retry, Tracer, unwatched
from graphreplay.function.cache.entries import (
    BackwardContext,
    CacheEntry,
    Function,
    Lead,
    Slot,
    WarmupRecord,
    tokens_of,
)
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.effects.builder import ExprBuilder, finalizer_in, substitute
from graphreplay.function.flow.eager_breaks import Assignment, CaptureHandler
from graphreplay.function.flow.handlers import DryRunHandler, Returned, WarmupHandler
from graphreplay.function.options import Options
from graphreplay.function.state import signals
from graphreplay.function.state.changes import ArgumentContainers, Changes, Effects
from graphreplay.function.state.code import facts_of
from graphreplay.function.state.observer import Observer, blame
from graphreplay.function.state.ownership import Ownership
from graphreplay.function.state.places import Linked
from graphreplay.function.state.reach import Reach
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import WHOLE, Contents
from graphreplay.function.values.containers import ContainerType
from graphreplay.function.values.signature import ARRAY, CONSTANT, METHOD, STATE, FlatArgs, argument_names, paths
from graphreplay.reasons import Reason, Refusal, reason_among, refuse

_RETRIES = 16


class Unstable(Exception):
    """The capture did not go as the watched call before it had. Watch another."""


@dataclass
class Failure:
    """A capture that raised. Unless `certain`, the body may raise just the same when it runs plainly."""

    reason: Reason
    certain: bool


class Study:
    """One call of a function that has no graph for it yet."""

    def __init__(
        self,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: FlatArgs,
        cache: SignatureCache,
        backend: Backend,
        options: Options,
        backward_context: BackwardContext | None,
    ) -> None:
        self._backward_context = backward_context
        self._function, self.args, self.kwargs, self.call = function, args, kwargs, call
        self.cache, self._backend, self._options = cache, backend, options
        self._slots = list(cache.carried.values())
        self._walks: list[Walk] = []
        self._expected_writes: frozenset[Any] | None = None

    def close(self) -> None:
        while self._walks:
            self._walks.pop().close()

    def _walk(self) -> Walk:
        call, arrays = self.call, self._backend.arrays
        walk = Walk(arrays, self.cache.carried, trust_extensions=self._options.key is not None)
        names = argument_names(self._function, len(self.args), self.kwargs)
        state_paths = [path for path, token in paths(call.tokens, names) if token[0] is STATE or token[0] is METHOD]
        for state, path in zip(call.states, state_paths, strict=True):
            walk.add(state, path, weak=True)
        walk.add(self._function, "self")
        for token in call.tokens:
            if type(token[0]) is ContainerType:
                walk.add((token[0].cls, token[1].keys, token[1].setting), "a container among its arguments")
            elif token[0] is CONSTANT:
                walk.add(token[2], token[1].__name__)
        if self._backward_context is not None:
            walk.add_unwatched(self._backward_context.own_arrays)
            for root in self._backward_context.roots:
                walk.add(root, "self")
            walk.preload(self._backward_context.ran, self._backward_context.reach)
        self._walks.append(walk)
        return walk

    def watch(self, tracer: Tracer | None = None, handler: WarmupHandler | None = None) -> Any:
        """Run the call plainly, and leave a sighting of the state that it started in."""
        with Ownership(is_undone=False) as ownership:
            return self._watch(ownership, tracer, handler)

    def _watch(self, ownership: Ownership, tracer: Tracer | None, handler: WarmupHandler | None) -> Any:
        backend, cache, walk = self._backend, self.cache, self._walk()
        at_entry, tracer, ambient = self._carried_tokens(), tracer or backend.tracer(), backend.ambient()
        handler = handler or WarmupHandler(tracer, backend.arrays)
        observer = Observer(walk, tracer, backend.arrays, ownership, stop=False)
        cache.budget.spend()
        tracer.note_reach((), self._arrays_passed(), walk.reach.names)
        try:
            with handler:
                result = observer.run(self._function, self.args, self.kwargs)
        except Exception as error:
            cache.last_reason = self._failure(error, "raises", "it raises {}")
            raise
        is_sole = ownership.is_sole
        # As with another thread, changes that the watched code cannot have made are an eager function's.
        ownership.was_interrupted |= bool(handler.returns)
        changes, refusal = Changes(walk, ownership), observer.refusal or handler.refusal
        interference = None if is_sole and handler.returns else changes.interference()
        self._sight(walk, ownership, tracer, changes, refusal, interference, ambient, at_entry, handler.returns)
        return result

    def watch_dry(self, may_raise: bool) -> None:
        """The same, but the call is undone. It stops short of anything that could not be."""
        with Ownership(is_undone=True) as ownership:
            self._watch_dry(ownership, may_raise)

    def _watch_dry(self, ownership: Ownership, may_raise: bool) -> None:
        backend, roles, walk = self._backend, self.call.roles, self._walk()
        at_entry, trial, ambient = self._carried_tokens(), backend.dry_run(stop=True), backend.ambient()
        observer = Observer(walk, trial, backend.arrays, ownership, stop=True)
        values = [slot.get() for slot in self._slots]
        self.cache.budget.spend()
        # Containers that are also state are undone with it.
        copies = {id(value): value for value in self.call.objects if id(value) in walk.reached}
        args, kwargs, placed = (substitute(each, roles, copies) for each in (self.args, self.kwargs, values))
        ownership.copies = _ids_of_copies(copies)
        refusal, is_raising = None, False
        try:
            _assign(self._slots, placed)
            trial.note_reach((), self._arrays_passed(), walk.reach.names)
            with DryRunHandler():
                observer.run(self._function, args, kwargs)
        except Refusal as stopped:
            refusal = stopped.reason
        except BaseException as error:
            if may_raise or not isinstance(error, Exception):
                is_raising = True
                raise
            refusal = self._failure(error, "padding", "with padding it raises {}")
        finally:
            changes, refusal = Changes(walk, ownership), refusal or observer.refusal
            try:
                if not is_raising:
                    interference = changes.interference()
                    record = self._sight(walk, ownership, trial, changes, refusal, interference, ambient, at_entry, [])
                    record.is_dry = refusal is not None
            finally:
                changes.undo(keep_caches=True)
                _put_back(self._slots, values, changes)
                trial.undo()
                backend.restore_ambient(ambient)

    def _arrays_passed(self) -> list[Any]:
        """Those that the walk does not reach."""
        try:
            return self.call.extended([slot.get() for slot in self._slots]).arrays
        except Refusal:
            return self.call.arrays

    def _carried_tokens(self) -> list[Any]:
        return [(slot, tokens_of(slot.get(), self.call.roles)) for slot in self._slots]

    def _sight(
        self,
        walk: Walk,
        ownership: Ownership,
        tracer: Tracer,
        changes: Changes,
        refusal: Reason | None,
        interference: Reason | None,
        ambient: Any,
        at_entry: list[Any],
        returns: list[Returned | None],
    ) -> WarmupRecord:
        cache = self.cache
        refusal = (
            self._placed(tracer.idleness([*self.call.arrays, *walk.reached_arrays]), walk)
            or tracer.refusal
            or refusal
            or changes.refusal()
            or self._ambient_refusal(ambient, walk)
        )
        written = ownership.expectation(walk, changes.own)
        lead = Lead(list(walk.ran.values()), walk.reach, written, tracer, threading.get_ident(), returns)
        record = WarmupRecord(walk, self.call, cache.ignored, lead, refusal)
        record.carried += at_entry
        cache.learn_from_writes(changes.own, record, set(walk.reached))
        cache.last_reason = refusal or interference or cache.last_reason
        # What a call does while it fills a cache, the next one will not do. And a write that seemed to be another
        # thread's may be one that the call makes unseen, which a capture would not undo.
        if interference is None if refusal is None else not changes.filled_a_cache:
            cache.add_warmup(record)
        return record

    def capture(self, context: CaptureContext, lead: Lead | None) -> CacheEntry | Failure:
        """Record the call, with no effect. Raises Refusal or Unsettled, also with no effect."""
        hints = lead and lead.hints
        self._expected_writes = lead.written if lead else None
        for _ in range(_RETRIES):
            try:
                # A handler would see the stand-ins, or the memory that a trial launch has written.
                with signals.postponed(), contextlib.ExitStack() as until_undone:
                    ownership = until_undone.enter_context(Ownership(True, self._expected_writes))
                    outcome = self._attempt(context, lead, hints, ownership, until_undone.close)
            except Retry as retry:
                hints = retry.hints
                continue
            except NeedsWarmup:
                break
            if len(self.cache.carried) == len(self._slots):
                return outcome
            # With no warm-up, only the capture shows which state is rebound. That graph would never fit again.
            self._slots = list(self.cache.carried.values())
            self.cache.settled()
        raise Unstable

    def _attempt(
        self,
        context: CaptureContext,
        lead: Lead | None,
        hints: Any,
        ownership: Ownership,
        on_undone: Callable[[], None],
    ) -> CacheEntry | Failure:
        backend, call, slots, walk = self._backend, self.call, self._slots, self._walk()
        at_entry = [slot.get() for slot in slots]
        whole = call.extended(at_entry) if slots else call
        for state in whole.states if slots else ():
            walk.add(state, type(state).__name__)
        if lead is not None:
            walk.preload(lead.ran, lead.reach)
        pinned = {id(value) for value in whole.objects if id(value) in walk.reached}
        pinned_arrays = {index for index, array in enumerate(whole.arrays) if id(array) in pinned}
        recording = context.record(whole.arrays, pinned_arrays, walk.reached_arrays, hints)

        copies = {id(value): value for value in whole.objects if id(value) in pinned}
        copies.update(zip(map(id, whole.arrays), recording.static_inputs, strict=True))
        args, values, placed = (
            [substitute(value, call.roles, copies) for value in group]
            for group in (self.args, self.kwargs.values(), at_entry)
        )
        arguments = [copies[id(value)] for value in whole.objects]
        containers = ArgumentContainers(
            {
                position: copy
                for position, copy in enumerate(arguments)
                if call.roles.of(copy) is not ARRAY and id(copy) not in pinned
            }
        )

        ownership.copies = _ids_of_copies(copies)
        observer, ambient = Observer(walk, recording, backend.arrays, ownership, stop=True), backend.ambient()
        carried, arguments = functools.partial(_assignments, slots, placed), [*arguments, *call.states]
        returns = lead.returns if lead else None
        handler = CaptureHandler(recording, observer, walk, call.roles, arguments, containers, carried, returns)
        if _assignments(slots, at_entry):  # by another thread, since they were read
            raise Unstable
        try:
            try:
                _assign(slots, placed)
                with handler:
                    keywords = dict(zip(self.kwargs, values, strict=True))
                    result = observer.run(self._call_to_undo, (walk, observer, arguments, args, keywords), {})
            finally:
                changes = Changes(walk, ownership)
                at_exit, assignments = [slot.get() for slot in slots], carried()
                refusal = observer.refusal or recording.refusal or changes.refusal()
                refusal = refusal or self._ambient_refusal(ambient, walk)
                changes.undo()
                _put_back(slots, at_entry, changes)
                backend.restore_ambient(ambient)
        except Exception as error:
            if refusal is None:
                return self._explain(error, recording)
        if refusal is not None:
            raise Refusal(refusal)
        is_unconfirmed = self._expected_writes is None and bool(changes.own) and not ownership.is_sole
        on_undone()

        self._refuse_uncopied([array for array in whole.arrays if id(array) not in pinned], walk)
        writes = [change for change in changes.own if change.slot not in self.cache.carried]
        late_pins = any(id(value) in walk.reached and id(value) not in pinned for value in whole.objects)
        if interference := changes.interference():
            self.cache.settled()  # The state had come back, so the next watched call's writes are no drift.
        if late_pins or changes.cached_an_array or is_unconfirmed or interference:
            if changes.own and self._expected_writes is None:
                # With no warm-up to compare with, the writes that a second capture repeats are the call's own.
                self._expected_writes = ownership.expectation(walk, changes.own)
                raise Retry(hints)
            raise Unstable
        assignments += [
            (change.watch.place, change.key, (change.old, change.new) if change.key is WHOLE else change.new)
            for change in writes
            if isinstance(change.watch, Contents)
        ]
        try:
            builder_ = ExprBuilder(call.roles, arguments, walk.seen | walk.reached.keys())
            effects = Effects(builder_, assignments, containers.changed())
            if effects and self._backward_context is not None:
                raise refuse("gradients", "its Python stores a value", "Register that hook outside the function.")
            stored = len(builder_.outputs)
            build_result = builder_.builder(result)
            lasting = [index < stored or self._options.outputs == "fresh" for index in range(len(builder_.outputs))]
            assigned = {id(value) for place, _, value in assignments if isinstance(place, Linked)}
            gradients = {
                index for index, each in enumerate(builder_.outputs) if self._backward_context or id(each) in assigned
            }
            executable = recording.finish(builder_.outputs, lasting, list(walk.reached.values()), gradients)
        except Refusal as late:
            raise Refusal(self._placed(late.reason, walk) or late.reason) from None
        if not executable.accepts(whole.arrays):
            raise Unstable
        replay = CacheEntry(
            walk, call, self.cache.ignored, slots, whole, executable, effects, build_result, handler.eager_breaks
        )
        replay.returns_one_array = not effects and len(builder_.outputs) == 1 and result is builder_.outputs[0]
        if not effects and type(result) is tuple and list(map(id, result)) == list(map(id, builder_.outputs)):
            count = len(result)
            replay.finish = lambda arguments, outputs: tuple(outputs[:count])
        replay.drops_its_slots = (
            executable.breaks is None
            and builder_.used.isdisjoint(id(each) for each in placed if each is not None)
            and executable.unused_inputs.issuperset(range(len(call.arrays), len(whole.arrays)))
            and tokens_of(at_entry, call.roles) == tokens_of(at_exit, call.roles)
        )
        if (backward := executable.backward) is not None:
            replay.backward_context = BackwardContext(backward.own_arrays, list(backward.weights), [], Reach())
            if backward.runs_python:
                replay.backward_context.roots += [self._function, *call.states, *whole.states]
                replay.backward_context.ran, replay.backward_context.reach = list(walk.ran.values()), walk.reach
        if lead is None:
            self.cache.learn_from_writes(changes.own, replay, set(walk.reached))
        return replay

    def _call_to_undo(
        self, walk: Walk, observer: Observer, arguments: list[Any], args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        """A result with a finalizer must die under the observer, so that the finalizer's effects are undone too."""
        result = self._function(*args, **kwargs)
        if (reason := unwatched(self._against_finalizers, result, walk, arguments)) is not None:
            observer.refusal = observer.refusal or reason
            raise Refusal(reason)
        return result

    def _against_finalizers(self, result: Any, walk: Walk, arguments: list[Any]) -> Reason | None:
        older = walk.seen | walk.reached.keys() | set(map(id, arguments))
        return self._placed(finalizer_in(result, self.call.roles, older), walk)

    def _refuse_uncopied(self, arrays: Sequence[Any], walk: Walk) -> None:
        for array in arrays:
            not_copied = self._backend.arrays.not_copied
            for code in walk.codes if walk.reach.values & not_copied(array) else ():
                if lost := (facts_of(code).names - facts_of(code).only_called) & not_copied(array, code):
                    message = f"it may read {min(lost)} of a tensor argument"
                    raise Refusal(blame("tensor_metadata", message, ("", "", min(lost)), walk.codes))

    def _explain(self, error: Exception, recording: Recording) -> Failure:
        known = recording.explain(error)
        kind, message = known or ("capture_failed", "capturing it raised {}")
        return Failure(self._failure(error, kind, message), certain=known is not None)

    def _failure(self, error: Exception, kind: str, message: str) -> Reason:
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        places = places[::-1] + [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
        summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
        return reason_among(kind, message.replace("{}", summary), places)

    def _placed(self, reason: Reason | None, walk: Walk) -> Reason | None:
        """Move a reason found after the call from the caller's line to the function."""
        if reason is None or reason.kind in ("unreachable_tensor", "other_stream"):
            return reason
        return dataclasses.replace(blame(reason.kind, reason.message, "", walk.codes), fix=reason.fix)

    def _ambient_refusal(self, before: tuple[Any, ...], walk: Walk) -> Reason | None:
        for name, old, new in zip(self._backend.ambient_names, before, self._backend.ambient(), strict=True):
            if old != new:
                return blame("ambient", f"it leaves the setting '{name}' changed", "", walk.codes)
        return None


def _assign(slots: Sequence[Slot], values: Sequence[Any]) -> None:
    for slot, value in zip(slots, values, strict=True):
        slot.place.put(slot.key, value)


def _put_back(slots: Sequence[Slot], at_entry: Sequence[Any], changes: Changes) -> None:
    """But not where another thread has assigned since."""
    theirs = {change.slot for change in changes.others}
    for slot, value in zip(slots, at_entry, strict=True):
        if (slot.place.identity, slot.key) not in theirs:
            slot.place.put(slot.key, value)


def _ids_of_copies(copies: dict[int, Any]) -> set[int]:
    return {id(copy) for original, copy in copies.items() if id(copy) != original}


def _assignments(slots: Sequence[Slot], at_entry: Sequence[Any]) -> list[Assignment]:
    pairs = zip(slots, at_entry, strict=True)
    return [(slot.place, slot.key, new) for slot, old in pairs if (new := slot.get()) is not old]
