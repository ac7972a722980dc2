"""A captured call, and one replay of it: bind or copy the inputs, launch, hand out the results."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from graphreplay.driver import devices
from graphreplay.graph import current_streams
from graphreplay.graph.clone import ALIGNMENT, Binding
from graphreplay.graph.launch_queue import Queue
from graphreplay.ir.picture import Picture
from graphreplay.ir.program import Program
from graphreplay.ir.spans import Region
from graphreplay.reasons import Reason
from graphreplay.runtime.inputs import StaticInputs
from graphreplay.runtime.memory import Allocator, Maker
from graphreplay.runtime.results import Results

Run = Callable[[Sequence[Any]], list[Any]]
Launch = Callable[[int], None]  # on a stream
# Makes the eager call at a break, given its arrays. Returns those of its result, or None if it went another way.
EagerCallback = Callable[[int, list[Any]], list[Any] | None]

_SLOWEST_COPY = 25e9  # bytes per second


class Diverged(BaseException):
    """A replay stopped at this graph break, because the rest was captured for another outcome.

    All that came before has taken effect on the device. `progress` holds the values that the rest can need.
    """

    def __init__(self, index: int, outcome: Hashable, progress: Any) -> None:
        self.index, self.outcome, self.progress = index, outcome, progress


class Breaks(Protocol):
    """Where a replay stops for the host: to read a value, or to make an eager call."""

    outcomes: list[Hashable]  # of the reads, and None for the calls
    reasons: list[Reason]  # to give if the outcomes never repeat
    # For the next run.
    on_eager_call: EagerCallback | None
    start: tuple[Diverged, list[Any] | None] | None

    def can_continue(self, stop: Diverged, results: list[Any] | None, arrays: Sequence[Any]) -> bool:
        """Whether a run can start where another executable stopped, given that the outcomes were the same."""


class Backward(Protocol):
    """The backward pass of an executable whose results need gradients."""

    own_arrays: list[Any]  # the memory that the forward pass leaves for it
    weights: list[Any]  # the outside memory that it reads
    runs_python: bool  # such as hooks, which can read whatever the forward pass could
    forbids_writes: bool  # autograd may not let the caller write to a result that shares its memory

    @property
    def plain(self) -> Callable[..., Any]: ...

    fast: Callable[..., Any]  # what autograd calls in its place
    give_up: Callable[[Reason], None] | None  # makes later forward passes run plainly


@dataclass(eq=False, repr=False)
class Executable:
    """A backend fills it in, the passes change it, and `prepare` then sets `run` and `accepts`."""

    program: Program
    inputs: StaticInputs
    queue: Queue
    current_stream: Callable[[], int]
    launch: Launch
    nodes: int
    to_dot: Callable[[], str]
    picture: Callable[[], Picture]
    pool_holdings: Callable[[], dict[int, int]]
    owner: object  # of the graph
    keep_alive: list[object]  # freed only once the last launch has finished
    results: Results
    # Other libraries' current streams, which keep in step with the one that it is launched on.
    other_streams: Sequence[Callable[[], Any]] = ()
    has_external: bool = False
    has_its_kernels: Callable[[], bool] = lambda: True  # asking the driver about one that was unloaded crashes
    is_recaptured: bool = False  # by interpreting its program
    bound_inputs: dict[int, Binding] = field(default_factory=dict)
    bound_outputs: dict[Maker, tuple[Binding, Allocator]] = field(default_factory=dict)  # by the copies they replace
    unbindable: Region | None = None  # the graph overwrites it, so inputs that lie there are copied first
    # Those whose versions count the write.
    written_inputs: list[int] = field(default_factory=list)
    written_state: list[Any] = field(default_factory=list)

    passes: list[str] = field(default_factory=list)  # what each pass did, or why not
    trial_fault: str | None = None  # why it is launched as captured
    conditions: dict[str, Callable[[], bool]] = field(default_factory=dict)  # by what it means if one fails
    input_tests: list[Callable[[Sequence[Any]], bool]] = field(default_factory=list)
    # If set, it fits only the arguments that pass this, of those whose descriptions are the same once loosened.
    stride_test: Callable[[Sequence[Any]], bool] | None = None
    # If set, a run has no effect beyond its results and cannot fail, whatever the Python state,
    # as long as this test passes. Guards may then be checked while the device works.
    early: Callable[[], bool] | None = None
    # From a trial launch, or 0 if there was none. None if the graph must be used even if it is slower.
    kernel_seconds: float | None = None
    unused_settings: frozenset[str] = frozenset()  # ambient ones on which the call cannot depend
    is_pure: bool = False  # a run leaves nothing but its results
    draws: bool = False
    has_flow: bool = False  # graph breaks or conditional nodes
    tolerance: float = 0.0  # that suits the coarsest arithmetic in it
    needs_warm_up: bool = False  # as code does that compiles or tunes itself for each shape, or whose masks are dropped
    backward: Backward | None = None
    breaks: Breaks | None = None

    run: Run = field(init=False)
    # Whether the conditions hold, and these inputs overlap each other and the state as the captured ones did.
    accepts: Callable[[Sequence[Any]], bool] = field(init=False)
    checks_inputs: bool = field(init=False)  # whether `accepts` can say no

    def prepare(self) -> "Executable":
        inputs, conditions = self.inputs, list(self.conditions.values())
        tests = [*self.input_tests, *[inputs.accepts] * inputs.need_check]
        self.checks_inputs = bool(conditions or tests)
        self.accepts = inputs.accepts
        if conditions or self.input_tests:
            self.accepts = lambda arrays: all(map(operator.call, conditions)) and all(test(arrays) for test in tests)
        self.run = _replay_function(self)
        if self.other_streams:
            self.run = functools.partial(_in_step, self.run, self.current_stream, self.other_streams)
        draw, has_its_kernels = self.picture, self.has_its_kernels
        self.picture = functools.cache(lambda: draw() if has_its_kernels() else ())
        return self

    def skip_trials(self, fault: str) -> "Executable":
        self.trial_fault = fault
        self.passes.append(f"launched as captured: {fault}")
        return self

    def holdings(self) -> dict[int, int]:
        """The bytes that it keeps, by keys that other executables share if they share that memory."""
        return self.pool_holdings() | {id(self.inputs): self.inputs.bytes_held}

    def copy_seconds(self, arrays: Sequence[Any]) -> float:
        """At most about how long a run on these inputs spends on copies that a plain call would not make."""
        inputs, device = self.inputs, self.inputs.memory.device
        spans = inputs.spans_of(arrays)
        copied = {
            i: end - start for i, (start, end) in spans.items() if i not in self.bound_inputs or start % ALIGNMENT
        }
        size = sum(each * (1 + (index in inputs.written)) for index, each in copied.items())
        size += sum(each for maker, each in self.results.copied_bytes.items() if maker not in self.bound_outputs)
        # A copy reads and writes, and may reach only a part of the peak.
        return size / (math.inf if device < 0 else max(devices.memory_bandwidth(device) / 8, _SLOWEST_COPY))


def _in_step(
    run: Run, first: Callable[[], int], others: Sequence[Callable[[], Any]], arrays: Sequence[Any]
) -> list[Any]:
    stream = first()
    apart = [each for source in others if (each := source()) != stream]
    if not apart:
        return run(arrays)
    with current_streams.ordered_with(apart, stream):
        return run(arrays)


def _replay_function(executable: Executable) -> Run:
    """Everything is looked up here, once, and steps that this graph does not need cost one test each."""
    inputs, queue, current_stream = executable.inputs, executable.queue, executable.current_stream
    lock, launch, unbindable = queue.lock, executable.launch, executable.unbindable
    makers = [each for each in executable.results.makers if each not in executable.bound_outputs]
    bound, written_inputs, written_state = executable.bound_inputs, executable.written_inputs, executable.written_state
    bound_inputs = [(i, inputs.address_of[i], binding, inputs.loader([i])) for i, binding in bound.items()]
    bound_stores = [(binding, each) for index, binding in bound.items() if (each := inputs.storer([index]))]
    bound_outputs = [(binding, *allocator) for binding, allocator in executable.bound_outputs.values()]
    copied = [index for index in inputs.extents if index not in bound]
    load, store = inputs.loader(copied), inputs.storer(copied, written_inputs)
    # Other libraries destroy their streams, whose handles then come back.
    count_writes, may_be_new = inputs.memory.count_writes, executable.has_external
    no_results: list[Any] = [None] * executable.results.count

    def run(arrays: Sequence[Any]) -> list[Any]:
        stream, results = current_stream(), no_results.copy()
        with lock:
            if stream or queue.last_stream != 0:
                queue.enter(stream, may_be_new)
            try:
                for index, address_of, binding, load_one in bound_inputs:
                    address = address_of(arrays[index])
                    if address % ALIGNMENT or (unbindable and unbindable.touches(address, address + 1)):
                        load_one(arrays, stream)  # type: ignore[misc]
                        address = binding.home
                    if address != binding.address:
                        binding.move(address)
                if load:
                    load(arrays, stream)
                for binding, allocate, address_of, hand_out, position in bound_outputs:
                    block = allocate()
                    # A caller that drops each result before the next call gets the same memory again.
                    if (address := address_of(block)) != binding.address:
                        binding.move(address)
                    if position is None:
                        hand_out(block, results)
                    else:
                        results[position] = block
                launch(stream)
                # First, since an argument may be another graph's borrowed result, in the memory that these copy from.
                for make in makers:
                    make(results, arrays, stream)
                if store:
                    store(arrays, stream)
                for binding, store_one in bound_stores:
                    if binding.address == binding.home:
                        store_one(arrays, stream)
            finally:
                if stream:
                    queue.leave(stream)
        if written_inputs or written_state:
            # Autograd relies on these counts to notice that a saved tensor was overwritten.
            count_writes([*written_state, *(arrays[index] for index in written_inputs)])
        return results

    return run
