"""An eager call as a capture finds it: what to call on each replay, and the state that it must see."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, CodeType, FunctionType
from typing import Any

from graphreplay.backend import NeedsWarmup, Recording, watched
from graphreplay.function.effects.builder import Builder, ExprBuilder
from graphreplay.function.flow.handlers import EagerCall, FlowHandler, Returned, arrays_given
from graphreplay.function.state.changes import ArgumentContainers, Changes
from graphreplay.function.state.code import facts_of
from graphreplay.function.state.observer import Observer
from graphreplay.function.state.places import Place
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import WHOLE, Contents
from graphreplay.function.values import pytree
from graphreplay.function.values.signature import Roles
from graphreplay.reasons import Refusal, refuse

Assignment = tuple[Place, Any, Any]

_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())


@dataclass
class EagerBreak:
    function: Builder
    args: list[Builder]
    kwargs: dict[str, Builder]
    # What the call has assigned so far. A replay's own assignments come only at its end.
    assigned: list[tuple[Place, Any, Builder]]
    outcome: tuple[Any, ...]  # the result's structure, and then its arrays' descriptions

    def __post_init__(self) -> None:
        self.returns_none = self.outcome == (pytree.Leaf(None),)
        self.returns_one_array = self.outcome[0] is pytree.AN_ARRAY


class _CallBuilder(ExprBuilder):
    """Also remakes a function that was defined during the call, as its variables are the capture's."""

    def _composite(self, value: Any, depth: int) -> Builder:
        if type(value) is BuiltinFunctionType:
            owner, name = self.builder(value.__self__, depth + 1), value.__name__
            return (lambda *sources: getattr(owner(*sources), name)) if value.__self__ else lambda *sources: value
        if type(value) is not FunctionType:
            return super()._composite(value, depth)
        code, variables, identity = value.__code__, value.__globals__, id(value)
        cells = [self._cell(*each, code, depth) for each in zip(code.co_freevars, value.__closure__ or (), strict=True)]
        defaults, keywords = (self.builder(each, depth + 1) for each in (value.__defaults__, value.__kwdefaults__))

        def build(*sources: Any) -> Any:
            function = FunctionType(code, variables, None, defaults(*sources), tuple(cell(*sources) for cell in cells))
            function.__kwdefaults__ = keywords(*sources)
            return sources[2].setdefault(identity, function)

        return build

    def _cell(self, name: str, cell: CellType, code: CodeType, depth: int) -> Callable[..., CellType]:
        if id(cell) in self._older:
            return lambda *sources: cell
        if _assigns(code, name):
            message = f"an eager function assigns {name}, a variable of the function around it"
            raise refuse("eager_call", message, "Return the value instead.")
        contents = self.builder(cell.cell_contents, depth + 1)
        return lambda *sources: CellType(contents(*sources))


def _assigns(code: CodeType, name: str) -> bool:
    inner = [each for each in code.co_consts if type(each) is CodeType and name in each.co_freevars]
    return name in facts_of(code).stores or any(_assigns(each, name) for each in inner)


def _held_locks(walk: Walk) -> set[int]:
    """A replay takes none."""
    return {
        identity
        for identity, each in walk.reached.items()
        if (type(each) is _LOCK and each.locked()) or (type(each) is _RLOCK and "owner=0 " not in repr(each))
    }


class CaptureHandler(FlowHandler):
    """`carried` gives the assignments so far to carried state. `returns` are those of the watched call."""

    def __init__(
        self,
        recording: Recording,
        observer: Observer,
        walk: Walk,
        roles: Roles,
        arguments: Sequence[Any],
        containers: ArgumentContainers,
        carried: Callable[[], list[Assignment]],
        returns: Sequence[Returned | None] | None,
    ) -> None:
        super().__init__()
        self.brancher = self._recording = recording
        self._observer, self._walk, self._roles, self._arguments = observer, walk, roles, arguments
        self._containers, self._carried, self._returns = containers, carried, returns
        self._callers_locks = _held_locks(walk)
        self.eager_breaks: dict[int, EagerBreak] = {}  # by their cuts

    def call_eagerly(self, call: EagerCall) -> Any:
        recording, walk = self._recording, self._walk
        recording.prepare_break()
        if self._returns is None:
            raise NeedsWarmup
        returned = next(iter(self._returns[len(self.eager_breaks) :]), None)
        if returned is None:
            raise refuse("eager_call", "it calls an eager function that raised in the warm-up, or was not called there")
        if _held_locks(walk) - self._callers_locks:
            raise refuse("lock", "it calls an eager function while it holds a lock", "Take the lock in that function.")
        if self._containers.changed():
            message = "it edits a container among its arguments before it calls an eager function"
            raise refuse("eager_call", message, "Edit the container after that call.")

        builder_ = _CallBuilder(self._roles, self._arguments, walk.seen | walk.reached.keys())
        with recording.suspended():
            try:
                marked = call.function
                function = builder_.builder(marked) if call.is_local else lambda *sources: marked
                args = [builder_.builder(each) for each in call.args]
                kwargs = {name: builder_.builder(each) for name, each in call.kwargs.items()}
                assigned = [(place, key, builder_.builder(value)) for place, key, value in self._assignments()]
            except Refusal as refusal:
                message = refusal.reason.message.replace("returns or stores", "hands an eager function")
                raise refuse("eager_call", message) from None
            outcome = returned.outcome(self._roles.arrays)
            given = arrays_given(call.args, call.kwargs, self._roles.arrays)
        if len(given) != len(returned.kept):
            raise refuse("eager_call", "it gives an eager function other arguments than in the warm-up")
        kept = list(itertools.compress(given, returned.kept))
        self.eager_breaks[recording.break_count] = EagerBreak(function, args, kwargs, assigned, outcome)
        static_inputs = recording.break_for_call(builder_.outputs, returned.arrays, kept)
        for path, part in pytree.parts(returned.structure, "what an eager function returns"):
            if type(part) is pytree.Leaf:
                walk.add(part.value, path)
        return pytree.join(returned.structure, iter(static_inputs), given)

    def _assignments(self) -> list[Assignment]:
        changes = Changes(self._walk, self._observer.ownership).own
        return self._carried() + [
            (each.watch.place, each.key, dict(each.new) if each.key is WHOLE else each.new)
            for each in changes
            if isinstance(each.watch, Contents) and each.slot not in self._walk.carried
        ]

    def run_body(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Its Python runs once, however often the device runs it. So it may not even change a local variable."""
        walk = Walk(self._roles.arrays, (), trust_extensions=True)
        try:
            walk.add(function, "the body")
            walk.add(tuple(args), "operands")
            with self._observer.also_feeding(walk):
                result = watched(function, *args)
            for change in Changes(walk, self._observer.ownership.without_expectation()).own:
                raise refuse("conditional", f"a body of cond, switch or while_loop has a Python effect: {change}")
            return result
        finally:
            walk.close()
