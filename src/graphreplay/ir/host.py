"""The host program: what a replay computes in Python from changing numbers, host arrays and reads of the device.

Its steps have no effects, and put their results into one list of values.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphreplay.ir.expr import Epilogue, Expr, Made

# The positions of the values that each replay brings.
VARIABLES, ARRAYS, CONTAINERS, OUTPUTS = range(4)
RAISES = "an error"  # the outcome of a stage that failed


class HostStep(NamedTuple):
    result: int
    function: Callable[..., Any]
    operands: tuple[int, ...]


@dataclass
class Stage:
    """The first one runs before the launch, the last one after it, and each other one at a graph break."""

    steps: list[HostStep] = field(default_factory=list)
    uploads: list[HostStep] = field(default_factory=list)  # give values to the device


class HostProgram:
    """Holds the values of one replay at a time. The caller serializes them."""

    def __init__(self) -> None:
        self.constants: list[Any] = [None] * (OUTPUTS + 1)  # with None where a step puts its result
        self.stages = [Stage(), Stage()]
        self.values: list[Any] = []

    def __bool__(self) -> bool:
        return len(self.constants) > OUTPUTS + 1

    def begin(self, variables: Sequence[Any], arrays: Sequence[Any], containers: Container[int] = ()) -> bool:
        """False if a step fails, as one does whose value would take the call another way than in the capture."""
        values = self.constants.copy()
        values[:OUTPUTS] = variables, arrays, containers
        try:
            _run(self.stages[0].steps, values)
        except Exception:
            return False
        self.values = values
        return True

    def conditions(self) -> "HostProgram":
        """The steps before the launch that need only the variables."""
        other, needs_more = HostProgram(), {ARRAYS, CONTAINERS}
        for step in self.stages[0].steps:
            if needs_more.isdisjoint(step.operands):
                other.stages[0].steps.append(step)
            else:
                needs_more.add(step.result)
        used = {each for step in other.stages[0].steps for each in step.operands}
        other.constants = [each if position in used else None for position, each in enumerate(self.constants)]
        return other

    def admits(self, variables: Sequence[Any]) -> bool:
        is_met = self.begin(variables, ())
        self.values = []
        return is_met

    def merge(self, position: int, user: Callable[..., Any], merged: Callable[..., Any]) -> None:
        """If the only step that uses this value calls `user`, `merged` takes the place of both steps."""
        lists = [each for stage in self.stages for each in (stage.steps, stage.uploads)]
        uses = [(steps, step) for steps in lists for step in steps if position in step.operands]
        if [step.function for _, step in uses] == [user]:
            (later, second), (earlier, first) = uses[0], next((x, y) for x in lists for y in x if y.result == position)
            later[later.index(second)] = HostStep(second.result, merged, first.operands)
            earlier.remove(first)

    def after_uploads(self, launch: Callable[[int], None]) -> Callable[[int], None]:
        uploads = self.stages[0].uploads

        def upload_and_launch(stream: int) -> None:
            _run(uploads, self.values)
            launch(stream)

        return upload_and_launch if uploads else launch

    def outcome(self, stage: int, position: int | None) -> Hashable:
        """Runs the stage, and gives the value that decides how the call goes on."""
        try:
            _run(self.stages[stage].steps, self.values)
            _run(self.stages[stage].uploads, self.values)
        except Exception:
            return RAISES
        return None if position is None else self.values[position]

    def around(self, epilogue: Epilogue) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        """Runs the last stage, and then the epilogue, which uses its values."""
        steps, finish, result = self.stages[-1].steps, epilogue.compile(), epilogue.result
        only = result.position if isinstance(result, Computed) and not epilogue.effects else None

        def finish_with_values(args: Sequence[Any], outputs: Sequence[Any]) -> Any:
            self.values[OUTPUTS] = outputs
            try:
                _run(steps, self.values)
                return finish(args, outputs) if only is None else self.values[only]
            finally:
                self.values = []

        return finish_with_values


def _run(steps: Sequence[HostStep], values: list[Any]) -> None:
    for result, function, operands in steps:
        if len(operands) == 1:
            values[result] = function(values[operands[0]])
        else:
            values[result] = function(*[values[each] for each in operands])


@dataclass(frozen=True, slots=True, eq=False)
class Computed(Expr):
    """One of a host program's values."""

    program: HostProgram
    position: int

    def evaluate(self, args: Sequence[Any], outputs: Sequence[Any], made: Made) -> Any:
        return self.program.values[self.position]

    def __str__(self) -> str:
        return f"host{self.position}"
