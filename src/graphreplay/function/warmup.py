"""A call that runs under the observer, and its warm-up: a plain call that records the state that it started in."""

import traceback
from collections.abc import Callable
from typing import Any, Protocol, Self

from graphreplay.backend import Tracer
from graphreplay.function.cache.entries import CacheEntry, WarmupRecord
from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.engine import Engine
from graphreplay.function.flow.handlers import DryRunHandler, Returns, WarmupHandler
from graphreplay.function.recursion import Headroom
from graphreplay.function.state.code import blame
from graphreplay.function.state.observed_run import CarriedState, ObservedRun
from graphreplay.function.state.ownership import Ownership
from graphreplay.function.state.walk import Walk
from graphreplay.function.values.containers import ContainerType
from graphreplay.function.values.pytree import copy_containers
from graphreplay.function.values.signature import CONSTANT, Arguments, FlatArgs, argument_names, state_paths, tokens_of
from graphreplay.reasons import Reason, Refusal, reason_among


class SubstituteCall(Protocol):
    """Stands for the user's call while another one is graphed: its padded form, or an example for `precapture`."""

    is_example: bool

    def plainly(self) -> Any: ...

    def use(self, graph: CacheEntry, flat: FlatArgs, replay: Callable[[], Any]) -> Any: ...


class ObservedCall:
    """A block that ends the call. On leaving it, other threads get their turn and the policy learns what happened."""

    def __init__(
        self,
        engine: Engine,
        given: Arguments,
        flat: FlatArgs,
        cache: SignatureCache,
        substitute: SubstituteCall | None = None,
    ) -> None:
        self.engine, self.given, self.flat, self.cache, self.substitute = engine, given, flat, cache, substitute
        self.slots = list(cache.carried.values())
        self.expected_writes: frozenset[Any] | None = None  # those that a capture should make, if that is known
        self.has_other_signature = False  # since an argument is no longer a variable
        self._walks: list[Walk] = []
        self._headroom = Headroom()

    def __enter__(self) -> Self:
        self.engine.observed_calls += 1
        self._headroom.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.engine.capture_lock.release()
            self.close()
        finally:
            self._headroom.__exit__()
            with self.engine.mutex:
                self.engine.policy.learn(self.cache)

    def close(self) -> None:
        while self._walks:
            self._walks.pop().close()

    def fix_argument(self, position: int, how: str) -> None:
        self.engine.table.arguments.fix(position, how)
        self.has_other_signature = True

    def fix_slot(self, name: Any, how: str) -> None:
        self.cache.variables.fix(name, how)
        self.cache.warmups = []

    def plainly(self) -> Any:
        return self.engine.plain.run(*self.given) if self.substitute is None else self.substitute.plainly()

    def start_walk(self) -> Walk:
        """From the function and the objects among its arguments."""
        engine, flat, (args, kwargs) = self.engine, self.flat, self.given
        skipped = self.cache.carried | self.cache.variables.slots
        walk = Walk(engine.backend.arrays, skipped, trust_extensions=engine.options.key is not None)
        names = argument_names(engine.function, len(args), kwargs)
        for state, path in zip(flat.states, state_paths(flat, names), strict=True):
            walk.add(state, path, weak=True)
        walk.add(engine.function, "self")
        for token in flat.tokens:
            if type(token[0]) is ContainerType:
                walk.add((token[0].cls, token[1].keys, token[1].setting), "a container among its arguments")
            elif token[0] is CONSTANT:
                walk.add(token[2], token[1].__name__)
        if (context := engine.backward_context) is not None:
            walk.add_unwatched(context.own_arrays)
            for root in context.roots:
                walk.add(root, "self")
            walk.preload(context.ran, context.reach)
        self._walks.append(walk)
        return walk


def reason_for_error(error: Exception, kind: str, message: str) -> Reason:
    """The error's summary takes the place of {} in the message."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = places[::-1] + [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
    return reason_among(kind, message.replace("{}", summary), places)


def at_function(reason: Reason | None, walk: Walk) -> Reason | None:
    """Move a reason found after the call from the caller's line to the function."""
    if reason is None or reason.kind in ("unreachable_tensor", "other_stream"):
        return reason
    return blame(reason.kind, reason.message, "", walk.codes, fix=reason.fix)


def warm_up(call: ObservedCall) -> Any:
    """The call takes effect as a plain one. With a substitute, the observed run is undone, and that takes effect."""
    engine = call.engine
    if call.substitute is not None:
        # Undoing the dry run would undo the writes of other threads' plain calls as well.
        if engine.plain.others_finish():
            _dry_run(call, may_raise=call.substitute.is_example)
        engine.capture_lock.release()
        return call.plainly()
    engine.stats.eager_calls += 1
    try:
        return observe(call)
    except Exception:
        reason = call.cache.last_reason
        if reason is not None and reason.kind == "raises":
            engine.stats.note(reason)
        raise


def observe(call: ObservedCall, tracer: Tracer | None = None, handler: WarmupHandler | None = None) -> Any:
    """A call that resumes after a graph break brings its own tracer and handler."""
    with Ownership(is_undone=False) as ownership:
        walk, tracer = call.start_walk(), tracer or call.engine.backend.tracer()
        handler = handler or WarmupHandler(tracer, walk.arrays)
        run = _WarmupRun(call, walk, tracer, ownership, stop=False)
        tracer.note_reach((), _arrays_passed(call), walk.reach.names)
        try:
            with handler:
                result = run.observer.run(call.engine.function, *call.given)
        except Exception as error:
            call.cache.last_reason = reason_for_error(error, "raises", "it raises {}")
            raise
        # As with another thread, changes that the observed code cannot have made are an eager function's.
        only_eager_calls_ran = ownership.is_sole and bool(handler.returns)
        ownership.was_interrupted |= bool(handler.returns)
        run.finish()
        interference = None if only_eager_calls_ran else run.changes.interference()
        run.record(run.observer.refusal or handler.refusal, interference, handler.returns)
        return result


def _dry_run(call: ObservedCall, may_raise: bool) -> None:
    """It stops short of anything that could not be undone."""
    with Ownership(is_undone=True) as ownership:
        walk, tracer = call.start_walk(), call.engine.backend.dry_run(stop=True)
        run = _WarmupRun(call, walk, tracer, ownership, stop=True)
        # Containers that are also state are undone with it.
        copies = {id(value): value for value in call.flat.objects if id(value) in walk.reached}
        args, kwargs, carried = (
            copy_containers(each, call.flat.roles, copies) for each in (*call.given, run.carried.at_entry)
        )
        ownership.note_copies(copies)
        refusal, is_raising = None, False
        try:
            run.carried.assign(carried)
            tracer.note_reach((), _arrays_passed(call), walk.reach.names)
            with DryRunHandler():
                run.observer.run(call.engine.function, args, kwargs)
        except Refusal as stopped:
            refusal = stopped.reason
        except BaseException as error:
            if may_raise or not isinstance(error, Exception):
                is_raising = True
                raise
            refusal = reason_for_error(error, "padding", "with padding it raises {}")
        finally:
            run.finish()
            refusal = refusal or run.observer.refusal
            try:
                if not is_raising:
                    record = run.record(refusal, run.changes.interference(), [])
                    record.is_dry = refusal is not None
            finally:
                run.undo(keep_caches=True)
                tracer.undo()


def _arrays_passed(call: ObservedCall) -> list[Any]:
    """The arrays among the arguments and the carried state, which the walk does not reach."""
    try:
        return call.flat.extended([slot.get() for slot in call.slots]).arrays
    except Refusal:
        return call.flat.arrays


class _WarmupRun(ObservedRun):
    def __init__(self, call: ObservedCall, walk: Walk, tracer: Tracer, ownership: Ownership, stop: bool) -> None:
        call.cache.budget.spend()
        super().__init__(walk, tracer, call.engine.backend, ownership, CarriedState(call.slots), stop)
        self._call = call
        # Taken now, since the run may edit the carried state.
        self._carried_tokens = [(slot, tokens_of(slot.get(), call.flat.roles)) for slot in call.slots]

    def record(self, refusal: Reason | None, interference: Reason | None, returns: Returns) -> WarmupRecord:
        cache, flat, walk, changes = self._call.cache, self._call.flat, self.walk, self.changes
        idleness = at_function(self.tracer.idleness([*flat.arrays, *walk.reached_arrays]), walk)
        refusal = idleness or self.tracer.refuse.first or refusal or self.refusal_of_changes()
        record = WarmupRecord(self, flat, cache.ignored, refusal, returns)
        record.carried += self._carried_tokens
        cache.learn_from_writes(changes.own, record, set(walk.reached))
        cache.last_reason = refusal or interference or cache.last_reason
        # A refusal is not kept if the call filled a cache, since the next call will not run that code. A success is
        # not kept if a write seemed to be another thread's: it may be the call's own, which a capture would not undo.
        if interference is None if refusal is None else not changes.filled_a_cache:
            cache.add_warmup(record)
            if idleness is None and not changes.filled_a_cache:
                self._call.engine.stats.note_obstacles(cache.family, refusal, self.obstacles())
        return record
