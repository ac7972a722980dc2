"""What `eager` and the conditionals do during a warm-up, a dry run or a capture. Elsewhere they are plain Python."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from graphreplay.backend import Arrays, Brancher, Capture, Tracer, call_observed
from graphreplay.function.effects import CopiedArguments, ExprBuilder
from graphreplay.function.state.code import facts_of
from graphreplay.function.state.locks import Locks
from graphreplay.function.state.observed_run import Changes, ObservedRun
from graphreplay.function.state.observer import PASSTHROUGH, this_thread
from graphreplay.function.state.places import Place
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import WHOLE
from graphreplay.function.values import pytree
from graphreplay.ir.expr import Apply, Const, Expr
from graphreplay.reasons import REAL_CALLS, Reason, Refusal, reason_here, refuse
from graphreplay.runtime.hints import NeedsWarmup
from graphreplay.runtime.host.recorder import HostRecorder
from graphreplay.runtime.host.stand_ins import is_number

_NO_VIEW = "Return a clone(), or take the view outside that function."
FOR_EAGER = "an eager function could use it"


class EagerCall(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_local: bool  # the function was marked during this call, and so may have been made in it


class Returned(NamedTuple):
    """What an eager call returned."""

    structure: Any
    arrays: list[Any]  # except those that it was given
    kept: Sequence[bool] = ()  # which of those it held on to

    @classmethod
    def of(cls, value: Any, arrays: Arrays, given: Sequence[Any] = ()) -> "Returned":
        found: list[Any] = []
        # An array that a copy would not stand for is state, as it is among arguments.
        structure = pytree.split(
            value, lambda v: isinstance(v, arrays.array_types) and arrays.describe(v), found, given
        )
        return cls(structure, found)

    def outcome(self, arrays: Arrays) -> tuple[Any, ...]:
        return self.structure, *map(arrays.describe, self.arrays)


Returns = list[Returned | None]  # of a warm-up's eager calls, with None for one that raised


def arrays_given(args: Sequence[Any], kwargs: dict[str, Any], arrays: Arrays) -> list[Any]:
    return Returned.of((*args, *kwargs.values()), arrays).arrays


class FlowHandler:
    """Receives this thread's eager calls and conditionals inside its block."""

    brancher: Brancher | None = None

    def __init__(self) -> None:
        self.token = object()  # stands for the handler where it must not be kept alive

    def call_eagerly(self, call: EagerCall) -> Any:
        raise NotImplementedError

    def run_body(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        return call_observed(function, *args)

    def __enter__(self) -> None:
        self._outer, this_thread.handler = this_thread.handler, self

    def __exit__(self, *error: object) -> None:
        this_thread.handler = self._outer


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Graphed functions in the block run plainly, as they do wherever the call around them is observed."""
    outer = this_thread.handler, this_thread.observer
    this_thread.handler, this_thread.observer = None, PASSTHROUGH
    try:
        yield
    finally:
        this_thread.handler, this_thread.observer = outer


class WarmupHandler(FlowHandler):
    """Keeps what eager calls return, because a capture cannot make them."""

    def __init__(self, tracer: Tracer, arrays: Arrays) -> None:
        super().__init__()
        self._tracer, self._arrays = tracer, arrays
        self.returns: Returns = []
        self.refusal: Reason | None = None

    def call_eagerly(self, call: EagerCall) -> Any:
        arrays = self._arrays
        self.returns.append(None)
        with self._tracer.suspended(), unobserved():
            given = arrays_given(call.args, call.kwargs, arrays)
            before, probe = list(map(arrays.describe, given)), arrays.probe(given)
            try:
                result = self.result_of(call)
            finally:
                kept, uses_gradients = probe()
            structure, found, _ = Returned.of(result, arrays, given)
            if uses_gradients:
                self.refusal = reason_here("gradients", "an eager function hooks or differentiates its argument")
            if any(arrays.shares_memory(each, given) for each in found):
                self.refusal = reason_here("eager_call", "an eager function returns a view of its argument", _NO_VIEW)
            if list(map(arrays.describe, given)) != before:
                self.refusal = reason_here("tensor_metadata", "an eager function reshapes a tensor that it is given")
            self.returns[-1] = Returned(structure, list(map(arrays.alias, found)), kept)
        return result

    def result_of(self, call: EagerCall) -> Any:
        return call.function(*call.args, **call.kwargs)


class DryRunHandler(FlowHandler):
    def call_eagerly(self, call: EagerCall) -> Any:
        message = "it calls an eager function, which a dry run could not undo"
        raise refuse("eager_call", message, REAL_CALLS)


@dataclass
class EagerBreak:
    """The eager call that each replay makes at one graph break."""

    function: Expr
    args: list[Expr]
    kwargs: dict[str, Expr]
    # What the call has assigned so far. A replay's own assignments come only at its end.
    assigned: list[tuple[Place, Any, Expr]]
    outcome: tuple[Any, ...]  # the result's structure, and then its arrays' descriptions

    def __post_init__(self) -> None:
        self.returns_none = self.outcome == (pytree.Leaf(None),)
        self.returns_one_array = self.outcome[0] is pytree.AN_ARRAY


class _CallBuilder(ExprBuilder):
    """Also remakes a function that was defined during the call, as its variables are the capture's."""

    def _computed(self, position: int) -> Expr:
        if not is_number(self._host.facts[position].example):
            self._host.give_up(self._host.facts[position].origins, FOR_EAGER)
        self._host.settle(position)
        return super()._computed(position)

    def _new_object(self, value: Any, depth: int) -> Expr:
        if type(value) is BuiltinFunctionType:
            owner = self.expr(value.__self__, depth + 1)
            return Const(value) if value.__self__ is None else Apply(getattr, [owner, Const(value.__name__)])
        if type(value) is not FunctionType:
            return super()._new_object(value, depth)
        code = value.__code__
        cells = [self._cell(*each, code, depth) for each in zip(code.co_freevars, value.__closure__ or (), strict=True)]
        defaults = [self.expr(each, depth + 1) for each in (value.__defaults__, value.__kwdefaults__)]
        parts = [Const(code), Const(value.__globals__), *defaults, *cells]
        return self._known.setdefault(id(value), Apply(make_function, parts, once=True))

    def _cell(self, name: str, cell: CellType, code: CodeType, depth: int) -> Expr:
        if id(cell) in self._older:
            return Const(cell)
        if _assigns(code, name):
            message = f"an eager function assigns {name}, a variable of the function around it"
            raise refuse("eager_call", message, "Return the value instead.")
        return Apply(CellType, [self.expr(cell.cell_contents, depth + 1)])


def make_function(code: CodeType, variables: Any, defaults: Any, keyword_defaults: Any, *cells: CellType) -> Any:
    function = FunctionType(code, variables, None, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    return function


def _assigns(code: CodeType, name: str) -> bool:
    inner = [each for each in code.co_consts if type(each) is CodeType and name in each.co_freevars]
    return name in facts_of(code).stores or any(_assigns(each, name) for each in inner)


class CaptureHandler(FlowHandler):
    """Breaks the graph at each eager call. `returns` are what those calls gave in the warm-up."""

    def __init__(
        self,
        recording: Capture,
        run: ObservedRun,
        arguments: CopiedArguments,
        returns: Returns | None,
        host: HostRecorder,
    ) -> None:
        super().__init__()
        self.brancher = self._recording = recording
        self._host = host
        self._run, self._arguments, self._returns, self._arrays = run, arguments, returns, run.walk.arrays
        self._locks = Locks(run.walk)
        self.eager_breaks: dict[int, EagerBreak] = {}  # by their numbers among all graph breaks

    def call_eagerly(self, call: EagerCall) -> Any:
        recording, walk = self._recording, self._run.walk
        recording.prepare_break()
        if self._returns is None:
            raise NeedsWarmup
        returned = next(iter(self._returns[len(self.eager_breaks) :]), None)
        if returned is None:
            raise refuse("eager_call", "it calls an eager function that raised in the warm-up, or was not called there")
        if self._locks.is_any_taken():
            raise refuse("lock", "it calls an eager function while it holds a lock", "Take the lock in that function.")
        if any(self._arguments.edited()):
            message = "it edits a container among its arguments before it calls an eager function"
            raise refuse("eager_call", message, "Edit the container after that call.")

        builder = _CallBuilder(self._arguments, walk, self._host)
        with recording.suspended():
            try:
                function = builder.expr(call.function) if call.is_local else Const(call.function)
                args = [builder.expr(each) for each in call.args]
                kwargs = {name: builder.expr(each) for name, each in call.kwargs.items()}
                writes = self._run.carried.writes() + Changes(walk, self._run.ownership).writes()
                assigned = [
                    (place, key, builder.expr(dict(new) if key is WHOLE else new)) for _, place, key, _, new in writes
                ]
            except Refusal as refusal:
                message = refusal.reason.message.replace("returns or stores", "hands an eager function")
                fix = refusal.reason.fix if refusal.reason.kind == "eager_call" else None
                raise refuse("eager_call", message, fix) from None
            outcome = returned.outcome(self._arrays)
            given = arrays_given(call.args, call.kwargs, self._arrays)
        if len(given) != len(returned.kept):
            raise refuse("eager_call", "it gives an eager function other arguments than in the warm-up")
        kept = list(itertools.compress(given, returned.kept))
        self.eager_breaks[recording.break_count] = EagerBreak(function, args, kwargs, assigned, outcome)
        static_inputs = recording.break_for_call(builder.outputs, returned.arrays, kept)
        for path, part in pytree.parts(returned.structure, "what an eager function returns"):
            if type(part) is pytree.Leaf:
                walk.add(part.value, path)
        return pytree.join(returned.structure, iter(static_inputs), given)

    def run_body(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Its Python runs once, however often the device runs it. So it may not even change a local variable."""
        walk, calls = Walk(self._arrays, (), trust_extensions=True), len(self._host.calls)
        try:
            walk.add(function, "the body")
            walk.add(tuple(args), "operands")
            with self._run.observer.also_feeding(walk):
                result = call_observed(function, *args)
            for change in Changes(walk, self._run.ownership.without_expectation()).own:
                raise refuse("conditional", f"a body of cond, switch or while_loop has a Python effect: {change}")
            if len(self._host.calls) > calls:
                raise refuse(
                    "conditional", "a body of cond, switch or while_loop appends to a list, or sets a learning rate"
                )
            return result
        finally:
            walk.close()
