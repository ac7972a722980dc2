"""The interfaces between the decorator and a backend. Arrays are opaque to the decorator."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

from graphreplay.graph.adapters import Objection
from graphreplay.graph.pool import Pool
from graphreplay.ir.program import Program
from graphreplay.ir.source import Source
from graphreplay.reasons import Reason, Refusals
from graphreplay.runtime.executable import Executable
from graphreplay.runtime.hints import CaptureHints, CaptureRequest

T = TypeVar("T")

# Addresses of machine words, in stages: a stage may be read only while the words of those before it are unchanged.
Words = Sequence[Sequence[int]]


class Link(NamedTuple):
    """An attribute of an array that changes outside its `__dict__`. It is guarded once code names a trigger."""

    name: str
    triggers: tuple[str, ...]
    writable: bool
    words: Callable[[], Words | None]


class Checkpoint(NamedTuple):
    """The activation checkpoint around a call. Both objects can be referred to weakly."""

    region: object
    recomputation: object | None  # new for each one, and None in the first pass


def ignore(*event: Any, **details: Any) -> None:
    """For the events of a tracer that a backend has no use for."""


def call_observed(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run the user's code from within a tracer, whose own frames the observer skips."""
    return function(*args, **kwargs)


def call_unobserved(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run code that the observer must not take for the call's own."""
    return function(*args, **kwargs)


class Tracer(Protocol):
    """Sees the device work of one call, between `__enter__` and `__exit__`."""

    found: CaptureHints
    refuse: Refusals

    def __enter__(self) -> object: ...

    def __exit__(self, *error: Any) -> None: ...

    def suspended(self) -> AbstractContextManager[object]:
        """For a block whose device work is no part of the call."""

    def before_builtin(self, builtin: Any, frame: FrameType) -> None:
        """The body is about to call a C function. May raise Refusal."""

    def after_builtin(self, builtin: Any) -> None: ...

    def before_compiled(self, written: Sequence[Any]) -> None:
        """Until `after_compiled`, kernels come from a compiler. Of older memory they write only these arrays."""

    def after_compiled(self) -> None: ...

    def expect_foreign_code(self) -> None:
        """The body can reach code that launches kernels by itself."""

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        """The body has come to reach these modules and arrays. `names` are all that its code has used so far.

        A module that is only named, and perhaps never used, is given as "name.*".
        """

    def before_internal(self, frame: FrameType) -> None:
        """A function is about to run in a library's internals, which the observer otherwise leaves alone."""

    def may_have_made(self, array: Any) -> bool:
        """False if none of the call's ops made this array's memory."""

    def idleness(self, arrays: Sequence[Any]) -> Reason | None:
        """After the call, given the arrays that it could reach: a reason if it left the device alone."""


class DryRun(Tracer, Protocol):
    """Traces an eager call so that its device effects can be listed and undone."""

    def written(self) -> dict[str, Any]:
        """The memory, older than the call, that it wrote, by names that hold for other calls too."""

    def untouched(self, arrays: Sequence[Any]) -> list[Any]: ...

    def undo(self) -> None: ...


class Brancher(Protocol):
    """Records control flow that the device decides. Each function is called once."""

    def is_on_device(self, value: Any) -> bool: ...

    def switch(self, choice: Any, is_test: bool, branches: Sequence[Callable[[], list[Any]]]) -> list[Any]:
        """A test chooses the second branch if it is true. An index is clamped."""

    def loop(
        self, flag: Any, carry: list[Any], body: Callable[..., list[Any]], test: Callable[..., Any], limit: int | None
    ) -> list[Any]: ...


class Resumption(Tracer, Brancher, Protocol):
    """Traces an eager call that takes over from a diverged graph. It repeats no device work before that break."""

    is_behind: bool
    has_strayed: bool

    def pass_call(self) -> list[Any] | None:
        """At an eager call that was made already: the arrays that it returned, or None if the graph diverged here."""


class Capture(Tracer, Brancher, Protocol):
    """One capture of a call. Its device work takes no effect until the executable runs."""

    static_inputs: list[Any]
    ops_run: Sequence[Any]  # equal for two captures of a call that went the same way

    @property
    def break_count(self) -> int: ...

    def prepare_break(self) -> None:
        """Raises unless the graph can break here."""

    def break_for_call(self, given: Sequence[Any], examples: Sequence[Any], kept: Sequence[Any]) -> list[Any]:
        """Each replay makes an eager call here, which can use these arrays. Returns static inputs for its results."""

    def finish(
        self, outputs: Sequence[Any], lasting: Sequence[bool], reached: Sequence[Any], gradients: set[int]
    ) -> Executable:
        """`lasting` says which outputs must survive the next call; `reached` lists all guarded objects.

        The outputs that are `gradients` come and go together, so they may share one allocation.
        """

    def explain(self, error: Exception) -> tuple[str, str] | None:
        """The kind and message for an error that capturing caused, or None if it may be the body's own."""


class CaptureContext(Protocol):
    """The memory that one function's graphs share."""

    def record(self, request: CaptureRequest) -> Capture: ...

    def trim(self) -> None:
        """Give back the memory that the framework caches."""


class ObserverRules(Protocol):
    """What the observer and the state walk must know of a framework's code and objects. The defaults say nothing."""

    # Modules whose objects and globals are the framework's own bookkeeping.
    framework_modules: tuple[str, ...]
    # Those of them whose objects launch kernels with no op, and those whose code, and all that it calls, does.
    launchers: tuple[str, ...] = ()
    internals: tuple[str, ...]
    calls_back: tuple[str, ...] = ()  # internals that call functions which the walk cannot reach in them

    # Code that uses `__dict__` only to reach the attribute that its caller named.
    attribute_code: frozenset[CodeType] = frozenset()
    # Code that only sets up a new object, or whose reads cannot matter.
    inert_code: frozenset[CodeType] = frozenset()
    # Names that stand for something else in this code than the attributes of arrays that are so named.
    own_names: Mapping[CodeType, Set[str]] = {}
    constant_types: tuple[type, ...] = ()
    # Classes whose own attributes only number their instances.
    bookkeeping_classes: tuple[type, ...] = ()
    # Classes whose instances are the user's state, even if one of the `framework_modules` defines a subclass.
    state_types: tuple[type, ...] = ()
    # Attributes whose contents change only when those of other attributes do.
    implied_attributes: frozenset[str] = frozenset()

    def objection(self, name: str) -> Objection | None:
        """Why a call cannot be captured if it uses the launcher's class with this full name."""
        return None

    def attributes_of(self, value: object) -> tuple[Callable[[], dict[str, Any]], Callable[[str, Any], None]] | None:
        """For an extension object of the framework that holds state: functions to read all of it, and to write."""

    def understands(self, value: object) -> bool:
        """Whether this extension object is one whose state the tracer accounts for."""

    def is_compiler(self, code: CodeType, module: dict[str, Any]) -> bool:
        """Whether this code only compiles, or chooses among compiled versions."""

    def source_of(self, code: CodeType) -> tuple[CodeType, set[str], set[str]] | None:
        """For code that a compiler rewrote: the original, the names of all state baked in, and which are globals."""
        return None

    def written_by_compiled(self, frame: FrameType) -> Sequence[Any] | None:
        """If this frame is about to run a compiler's kernels: the arguments that those write."""
        return None

    def keep_uncompiled(self, code: CodeType) -> None:
        """Our own code may be called from within compiled code, where the compiler would take it for the user's."""
        return

    def constants_of(self, module: dict[str, Any]) -> Sequence[Any]:
        """The arrays in the globals of a module that a compiler generated."""
        return ()


class BlindSpot(NamedTuple):
    """An op at which it is unsafe to pad this dimension."""

    dimension: str
    problem: str
    source: Source


class PaddingOps(Protocol):
    """Padding arrays, and comparing the results of two calls."""

    def resized(self, array: Any, sizes: Mapping[int, int], fill: Any) -> Any:
        """A copy that is padded or shortened at the end of these axes."""

    def narrowed(self, array: Any, sizes: Mapping[int, int]) -> Any: ...

    def fills_of(self, program: Program) -> dict[int, Any]:
        """The value that marks padding, by the number of each input whose use shows it."""
        return {}

    def blind_spots(
        self, program: Program, bucket: Mapping[str, int], inputs: Mapping[int, list[tuple[Any, int, str]]]
    ) -> list[BlindSpot]:
        """Where padding does harm only for some values, so that a check could miss it.

        `inputs` has the padded axes, by the numbers of the input buffers. Each is an array, an axis and a dimension.
        """
        return []

    def without_plans(self, program: Program) -> AbstractContextManager[Any] | None:
        """Under this, the program's eager call builds no slow plan for a new shape, but may round differently."""
        return None

    def before_writes(self, padded: Any, sizes: Mapping[int, int]) -> Any:
        """What `write` needs to leave alone the elements that have not changed since. None if it cannot."""
        return None

    def write(self, array: Any, values: Any, before: Any) -> None: ...

    def write_uncounted(self, array: Any, values: Any, before: Any) -> None:
        """Leaves its write count alone, if it has one."""
        self.write(array, values, before)

    def scale_of(self, array: Any) -> float:
        """The size of its values, which is 0 only if they all are."""

    def difference(self, got: Any, want: Any, rtol: float | None, atol: float | None) -> str | None: ...

    def scaled_difference(self, got: Any, want: Any, tolerance: float, least_scale: float = 0) -> str | None:
        """With a tolerance that follows the dtype, and the size of the wanted values."""

    def gradient_comparison(self, state: Sequence[Any], given: Sequence[Any]) -> Any:
        """What compares their gradients in two calls, or None if none of these arrays needs a gradient."""
        return None


class Arrays(ObserverRules, PaddingOps, Protocol):
    """A framework's arrays, as signatures, guards and eager functions use them."""

    array_types: tuple[type, ...]

    def refresh(self) -> None:
        """Take in the libraries that have been imported or registered since."""
        return

    def is_adapted(self, array: Any) -> bool:
        """Whether it is an adapted library's, whose attributes are its own business."""
        return False

    def loosened(self, description: tuple[Any, ...]) -> tuple[Any, ...]:
        """Without what most graphs do not depend on. The others have a `stride_test`."""
        return description

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        """A quick test that arrays with no attributes of their own are distinct, and described as these are."""

    def describe(self, array: Any) -> tuple[Any, ...] | None:
        """The array's part of a signature, or None if it must be treated as state instead of copied."""

    def format(self, description: tuple[Any, ...]) -> dict[str, str]: ...

    def placement(self, array: Any) -> tuple[Any, ...]:
        """Everything about an outside array that a graph bakes in. It keeps the memory alive."""

    def put_back(self, array: Any, placement: tuple[Any, ...]) -> None: ...

    def words(self, array: Any) -> Words | None:
        """Words of which one changes whenever the placement does."""
        return None

    def linked(self, array: Any) -> list[Link]:
        return []

    def not_copied(self, array: Any, code: CodeType | None = None) -> set[str]:
        """Attributes in which a static input for this array would differ from it, as far as this code could care."""

    def write_count(self, array: Any) -> int: ...

    def copy(self, array: Any) -> Any: ...

    def alias(self, array: Any) -> Any:
        """The same memory and description, whatever later happens to the array."""

    def shares_memory(self, array: Any, others: Sequence[Any]) -> bool: ...

    def probe(self, arrays: Sequence[Any]) -> Callable[[], tuple[list[bool], bool]]:
        """The result tells which of them code has kept since, and whether it has used their gradients."""


class Backend(Protocol):
    name: str
    arrays: Arrays
    ambient_names: tuple[str, ...]
    may_be_in_checkpoint: Callable[[], object]  # a quick test to make before `checkpoint`
    is_profiling: Callable[[], object]  # and one before `labelled`

    def ambient(self) -> tuple[Hashable, ...]:
        """The global and per-thread settings that decide which kernels run."""

    def ambient_matcher(self, unused: frozenset[str], /) -> Callable[[], bool]:
        """A quick test that the other global settings are as they are now."""

    def obstacle(self) -> Reason | None:
        """Why nothing can be captured under the present global settings."""

    def is_capturing(self) -> bool: ...

    def labelled(self, name: str) -> AbstractContextManager[object]:
        """The profiler shows the block under this name."""

    def checkpoint(self) -> Checkpoint | None: ...

    def restore_ambient(self, settings: tuple[Hashable, ...]) -> None: ...

    def tracer(self) -> Tracer: ...

    def dry_run(self, stop: bool) -> DryRun:
        """With `stop`, what could not be undone raises Refusal before it happens."""

    def resumption(self, progress: Any) -> Resumption: ...

    def capture_context(self, pool: Pool | None) -> CaptureContext: ...

    def synchronize(self) -> None:
        """Wait for the work queued on the current stream."""
