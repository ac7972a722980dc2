"""Generates a program together with the calls to make and what happens between them."""

from dataclasses import dataclass

from hypothesis import strategies as st

from .programs import STATE, Program, programs

# Expressions over a `World`'s names. `turn` counts calls, so some move while their signature stays.
ARGUMENTS = (
    "new()",
    "new().t()",
    "window(0, n, 1)",
    "window(1, n, 1)",
    "window(n, n, 1)",
    "window(turn % 4, n, 1)",
    "window(turn % 2 * 2 * n * n, n, 1)",
    "window(0, 1, n)",
    "window(3, n + 1, 1)",
    "window(0, 2 * n, 2)",
    "window(1, 2 * n, 2)",
    "window(2, 0, 1)",
    "previous",
    "previous.t()",
    "kept(0)",
    "kept(1)",
    "state.a",
    "state.b.t()",
    "state.table['c'].detach()",
)
# To a signature these look like `new()`, though they share memory with the state or with another argument.
LOOKALIKES = (*(f"{name}.detach()" for name in STATE), "previous.detach()")
CHANGES = (
    "pass",
    "refill({s})",
    "{s} = new()",
    "{s} = new().t()",
    "{s} = window(2, n, 1)",
    "{s} = kept(0)",
    "{s} = state.a",
    "{s}.data = new()",
    "state.a, state.b = state.b, state.a",
    "state.table = dict(c=new())",
    "state.scale = -state.scale",
    "state.flag = not state.flag",
    "refill(kept(0))",
)


@dataclass(frozen=True)
class Run:
    """After `change`, `calls` calls in a row, since only a call that repeats is captured."""

    change: str
    arguments: tuple[str, ...]
    calls: int


@dataclass(frozen=True)
class Scenario:
    program: Program
    size: int
    dtype: str
    warmup: int
    runs: tuple[Run, ...]


@st.composite
def scenarios(draw):
    def pick(options):
        return draw(st.sampled_from(options))

    program = draw(programs())
    arguments = [pick(pick((ARGUMENTS, ARGUMENTS, ("new()",)))) for _ in range(program.arity)]
    runs = [Run("pass", tuple(arguments), draw(st.integers(4, 6)))]
    for _ in range(draw(st.integers(1, 4))):
        # A near miss is what tempts the library to reuse a graph that no longer fits.
        if draw(st.booleans()):
            arguments[pick(range(program.arity))] = pick(pick((LOOKALIKES, ARGUMENTS)))
        runs.append(Run(pick(CHANGES).format(s=pick(STATE)), tuple(arguments), pick((4, 1, 2, 6))))
    return Scenario(
        program, pick((4, 5, 16, 40)), pick(("float32", "float64", "float16")), pick((2, 1, 0)), tuple(runs)
    )
