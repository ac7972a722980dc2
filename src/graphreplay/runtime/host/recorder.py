"""Writing a host program during a capture."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from graphreplay.ir.host import OUTPUTS, HostProgram, HostStep, Stage
from graphreplay.reasons import Reason, Refusal, Refusals, reason_here

# Where a value comes from. It is told how the value was used if the capture cannot follow that. It returns the reason
# to refuse the call, or None if it has seen to it that the next capture gets a constant instead.
Origin = Callable[[str], Reason | None]


def origin_here(kind: str, how_read: str) -> Origin:
    """For a value that a capture can either follow or not have at all."""
    what = "a device value on the host" if kind == "host_read" else "a CPU tensor"

    def give_up(how_used: str) -> Reason:
        return reason_here(kind, f"it reads {what} with {how_read}, which a replay would freeze, since {how_used}")

    return give_up


class HostValue:
    """A value of the host program, with the example that the capture works with."""

    __slots__ = ("_example", "_host", "_position")

    def __init__(self, host: "HostRecorder", position: int) -> None:
        self._host, self._position, self._example = host, position, host.facts[position].example


class Facts(NamedTuple):
    example: Any
    stage: int = 0
    origins: frozenset[Origin] = frozenset()
    has_few_values: bool = False  # so that a graph for each is affordable


class Framework:
    """What a backend adds. The defaults suit one that takes no part."""

    constructors: Sequence[Any] = ()  # which make its arrays from host data

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """One of its functions or constructors was given a stand-in."""
        return function(*fixed(args), **fixed(kwargs))

    def number_in(self, value: Any) -> Any:
        """A stand-in for the one element of an array. Any other value is returned as it is."""
        return value

    def position_of(self, value: Any) -> int | None:
        """For one of its arrays on the host, which the call returns or stores."""
        return None

    def graph_break(self, outcome: Callable[[], Hashable], expected: Hashable) -> None:
        raise NotImplementedError


class _ThisThread(threading.local):
    recorder: "HostRecorder | None" = None


this_thread = _ThisThread()


class HostRecorder:
    """Unless it `is_on`, nothing is followed. Without `has_stand_ins`, numbers and arrays stay plain."""

    def __init__(self, is_on: bool, has_stand_ins: bool, call_unobserved: Callable[..., Any]) -> None:
        self.is_on, self.has_stand_ins, self._unobserved = is_on, has_stand_ins, call_unobserved
        self.program, self.framework = HostProgram(), Framework()
        self.facts = [Facts(())] * (OUTPUTS + 1)
        self.met_values = False  # numbers or arrays that are to have stand-ins
        self.origins: dict[Origin, None] = {}  # of all stand-ins
        self.variables: list[Origin] = []  # those of them that are arguments or state
        self.leaves: list[Origin] = []  # of what is read before the launch, and could change before its use
        self.escaped: set[int] = set()  # the values that were used on other threads
        self.was_given_up, self.refusals = False, Refusals(stop=True)
        self.before_use: Callable[[frozenset[Origin]], None] | None = None  # of values from these origins
        # The effects that a replay repeats by calling the function at this position with this value.
        self.calls: list[tuple[int, Any]] = []
        self.unread: list[tuple[int, Any]] = []  # arrays on the device that the open stage reads, with their positions
        self._known: dict[Hashable, int] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Elsewhere, and on other threads, a stand-in acts as its example."""
        outer, this_thread.recorder = this_thread.recorder, self
        try:
            yield
        finally:
            this_thread.recorder = outer

    def close(self) -> None:
        """Breaks the cycles through the stand-ins and the backend."""
        self.framework, self.calls, self.unread, self.facts, self.origins = Framework(), [], [], [], {}
        self.variables, self.leaves, self._known, self.before_use = [], [], {}, None

    # Values

    def _add(self, facts: Facts, constant: Any = None) -> int:
        self.facts.append(facts)
        self.program.constants.append(constant)
        return len(self.facts) - 1

    def constant(self, value: Any) -> int:
        if type(value) not in (int, float):
            return self._add(Facts(value), value)
        if (key := repr(value) if type(value) is float else value) not in self._known:
            self._known[key] = self._add(Facts(value), value)
        return self._known[key]

    def position_of(self, value: Any) -> int:
        """Stand-ins may be inside lists, tuples and slices."""
        if issubclass(type(value), HostValue):
            return value._position if value._host is self else self.position_of(value._example)
        if type(value) in (list, tuple) and host_values_in(value):
            return self.record(functools.partial(_build, type(value)), value, can_fail=False)
        # The call may go on to change it.
        return self.constant(value.copy() if type(value) in (list, np.ndarray) else value)

    def origins_of(self, positions: Iterable[int]) -> frozenset[Origin]:
        return frozenset().union(*(self.facts[each].origins for each in positions))

    def leaf(self, get: Callable[..., Any], source: int | None, example: Any, origin: Origin) -> int:
        """Each replay gets it by calling `get`, with the value at `source` if there is one."""
        position = self._add(Facts(example, 0, frozenset([origin])))
        self.leaves.append(origin)
        self.program.stages[0].steps.append(HostStep(position, get, () if source is None else (source,)))
        return position

    def read(self, read: Callable[[Any], Any], array: Any, example: Any, origin: Origin) -> int:
        """The result of `read(array)`, which waits for the next graph break or for the end of the graph."""
        stages = self.program.stages
        source, position = self._add(Facts(None)), self._add(Facts(example, len(stages) - 1, frozenset([origin])))
        self.unread.append((source, array))
        stages[-1].steps.append(HostStep(position, read, (source,)))
        return position

    def record(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        *,
        can_fail: bool = True,
        has_few_values: bool = False,
    ) -> int:
        """Adds the step `function(*args, **kwargs)`, and runs it on the examples."""
        if kwargs:
            function = functools.partial(_with_keywords, function, tuple(kwargs))
        operands = tuple(map(self.position_of, (*args, *(kwargs or {}).values())))
        if (key := (function, operands)) in self._known:
            return self._known[key]
        given = [self.facts[each] for each in operands]
        stage, origins = max(each.stage for each in given), self.origins_of(operands)
        if self.before_use is not None:
            self._unobserved(self.before_use, origins)
        try:
            example = self._unobserved(_quietly, function, [each.example for each in given])
        except Exception as error:
            self.give_up(origins, f"computing with it raises {type(error).__name__}")
        if stage and can_fail:
            stage = len(self.program.stages) - 1
        has_few_values |= all(each.has_few_values or not each.origins for each in given)
        position = self._add(Facts(example, stage, origins, has_few_values))
        self.program.stages[stage].steps.append(HostStep(position, function, operands))
        if all(type(each.example) in (int, float) for each in given):
            self._known[key] = position
        if stage and can_fail:
            # The plain call would raise here, with none of its later effects.
            self._cut(None)
        return position

    def settle(self, position: int) -> Stage:
        """From here on, a replay has this value. Returns the stage that computes it."""
        if (stage := self.facts[position].stage) == len(self.program.stages) - 1:
            self._cut(None)
        return self.program.stages[stage]

    def upload(self, send: Callable[[Any], object], position: int) -> None:
        """Each replay calls `send` with this value, before the device work that follows."""
        self.settle(position).uploads.append(HostStep(self._add(Facts(None)), send, (position,)))

    # Conditions

    def require(self, position: int, how: str) -> Any:
        """The example, which the graph is then only good for. `how` says what the call does with it."""
        example, stage, origins, has_few_values = self.facts[position]
        if origins and not has_few_values:
            self.give_up(origins, how)
        if (key := ("required", position)) not in self._known:
            self._known[key] = position
            if stage:
                self._cut(position)
            else:
                self.expect(functools.partial(operator.eq, example), position)
        return example

    def expect(self, test: Callable[..., object], *positions: int) -> None:
        """A replay goes on from here only if these values pass the test."""
        self.record(functools.partial(_check, test), [HostValue(self, each) for each in positions])

    def expect_type(self, position: int) -> None:
        self.expect(functools.partial(_is_of, type(self.facts[position].example)), position)

    def _cut(self, position: int | None) -> None:
        program = self.program
        outcome = functools.partial(program.outcome, len(program.stages) - 1, position)
        self._unobserved(
            self.framework.graph_break, outcome, None if position is None else self.facts[position].example
        )
        for source, array in self.unread:
            program.constants[source] = array
        self.unread = []
        program.stages.append(Stage())

    def read_from_outputs(self, outputs: list[Any]) -> None:
        """At the end of the call. The arrays that are still unread join the graph's outputs."""
        for source, array in self.unread:
            step = HostStep(source, operator.itemgetter(len(outputs)), (OUTPUTS,))
            self.program.stages[-1].steps.insert(0, step)
            outputs.append(array)

    def give_up_variables(self, how: str) -> None:
        if self.variables:
            self.give_up(self.variables, how)

    def give_up(self, origins: Iterable[Origin], how: str) -> NoReturn:
        """Stops the call with a refusal, which only stands if `was_given_up` stays false."""
        if self.refusals.first is None:
            self.was_given_up = True
            reasons = [self._unobserved(origin, how) for origin in list(origins)]
            self.was_given_up = not any(reasons)
            self.refusals.first = next(filter(None, reasons), None) or self._unobserved(
                reason_here, "changing_state", how
            )
        raise Refusal(self.refusals.first)


def host_values_in(value: Any) -> list[HostValue]:
    found: list[HostValue] = []
    replaced(value, found.append)
    return found


def replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """With each stand-in in it replaced."""
    if issubclass(type(value), HostValue):
        return replace(value)
    if type(value) is slice:
        return slice(*replaced((value.start, value.stop, value.step), replace))
    if type(value) is dict:
        return {key: replaced(each, replace) for key, each in value.items()}
    return type(value)([replaced(each, replace) for each in value]) if type(value) in (list, tuple) else value


def examples(value: Any) -> Any:
    return replaced(value, operator.attrgetter("_example"))


def fixed(value: Any, how: str = "it is given to code that a capture cannot follow") -> Any:
    """With examples for stand-ins, which the graph is then only good for."""

    def example(each: HostValue) -> Any:
        if each._host is this_thread.recorder:
            return each._host.require(each._position, how)
        each._host.escaped.add(each._position)
        return each._example

    return replaced(value, example)


def _build(cls: Any, *items: Any) -> Any:
    return cls(items)


def _with_keywords(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))


def _quietly(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        return function(*args)


def _is_of(cls: type, value: Any) -> bool:
    return type(value) is cls


def _check(test: Callable[..., object], *values: Any) -> None:
    if not test(*values):
        raise ValueError("The value is not like that of the capture.")
