"""One replay: bind or copy the inputs, launch, hand out the results."""

import functools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from graphreplay.backend import Backward, Breaks
from graphreplay.driver.gather import Piece
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.inputs import Copy, Inputs
from graphreplay.frameworks.torch.outputs import BoundOutput, Gather, Maker
from graphreplay.graph.binding import ALIGNMENT, Binding
from graphreplay.ir.picture import Picture
from graphreplay.ir.spans import Region
from graphreplay.passes.trace import Unit


class Queue(Protocol):
    """Orders the launches of graphs that share memory."""

    lock: threading.RLock
    last_stream: int | None

    def enter(self, stream: int) -> None: ...

    def leave(self, stream: int) -> None: ...


@dataclass
class Plan:
    """All that a replay does. Passes change it before it becomes a Program."""

    nodes: int
    queue: Queue
    current_stream: Callable[[], int]
    copy: Copy
    launch: Callable[[int], None]
    to_dot: Callable[[], str]
    keep_alive: list[object]  # freed only once the last launch has finished
    owner: object
    gatherer: Callable[[list[Piece]], Gather | None]
    makers: list[Maker] = field(default_factory=list)
    output_count: int = 0
    bound_inputs: dict[int, Binding] = field(default_factory=dict)
    bound_outputs: list[BoundOutput] = field(default_factory=list)
    is_pure: bool = False
    draws: bool = False
    tolerance: float = 0.0
    has_flow: bool = False
    needs_warm_up: bool = False
    copied_bytes_per_second: float = math.inf
    picture: Callable[[], Picture] = tuple
    has_its_kernels: Callable[[], bool] = lambda: True  # asking the driver about one that was unloaded crashes
    holdings: Callable[[], dict[int, int]] = dict
    can_rebind: bool = True
    lends_results: bool = False
    unbindable: Region | None = None  # the graph overwrites it, so inputs that lie there are copied first
    # Those whose versions count the write.
    written_inputs: list[int] = field(default_factory=list)
    written_outside: list[torch.Tensor] = field(default_factory=list)
    early: Callable[[], bool] | None = None
    passes: list[str] = field(default_factory=list)
    units: Sequence[Unit] = ()
    copied_results: dict[Maker, int] = field(default_factory=dict)  # the bytes that each such maker copies
    kernel_seconds: float | None = None
    unused_settings: frozenset[str] = frozenset()
    conditions: dict[str, Callable[[], bool]] = field(default_factory=dict)  # by what it means if one fails


class Executable:
    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.plan = plan
        self.nodes, self.passes, self.early = plan.nodes, plan.passes, plan.early
        self.kernel_seconds, self.unused_settings = plan.kernel_seconds, plan.unused_settings
        self.checks_inputs, self.accepts = inputs.checks_inputs, inputs.accepts
        self.conditions: dict[str, Callable[[], bool]]
        require(self, plan.conditions)
        self.run = _specialized(plan, inputs)
        self.unused_inputs = inputs.unused
        self.is_pure, self.draws, self.needs_warm_up = plan.is_pure, plan.draws, plan.needs_warm_up
        self.tolerance, self.accepts_unpadded = plan.tolerance, inputs.accepts_unpadded
        self.has_flow = plan.has_flow
        self.backward: Backward | None = None
        self.breaks: Breaks | None = None
        self._inputs = inputs
        self.picture = functools.cache(lambda: plan.picture() if plan.has_its_kernels() else ())

    def to_dot(self) -> str:
        return self.plan.to_dot()

    def holdings(self) -> dict[int, int]:
        return self.plan.holdings() | {id(self._inputs): self._inputs.bytes_held}

    def copy_seconds(self, arrays: Sequence[Any]) -> float:
        plan, inputs = self.plan, self._inputs
        copied = [i for i in inputs.sizes if i not in plan.bound_inputs or arrays[i].data_ptr() % ALIGNMENT]
        results = sum(plan.copied_results.get(maker, 0) for maker in plan.makers)
        arguments = sum(inputs.sizes[index] * (1 + (index in inputs.written)) for index in copied)
        return (results + arguments) / plan.copied_bytes_per_second


def require(executable: Any, conditions: dict[str, Callable[[], bool]]) -> None:
    """Have the program accept inputs only while these hold."""
    tests, accepts = list(conditions.values()), executable.accepts if executable.checks_inputs else None
    executable.conditions = conditions
    if tests:
        executable.checks_inputs = True
        executable.accepts = lambda arrays: all(map(operator.call, tests)) and (accepts is None or accepts(arrays))


def _specialized(plan: Plan, inputs: Inputs) -> Callable[[Sequence[Any]], list[Any]]:
    """Everything is looked up here, once, and steps that this graph does not need cost one test each."""
    queue, current_stream, copy, launch, makers = plan.queue, plan.current_stream, plan.copy, plan.launch, plan.makers
    lock, unbindable, bound_outputs = queue.lock, plan.unbindable, plan.bound_outputs
    bound_inputs = [(index, binding, inputs.loader([index], copy)) for index, binding in plan.bound_inputs.items()]
    copied = [index for index in inputs.sizes if index not in plan.bound_inputs]
    load, store = inputs.loader(copied, copy), inputs.storer(copied, copy, plan.written_inputs)
    bound_stores = [
        (binding, each) for index, binding in plan.bound_inputs.items() if (each := inputs.storer([index], copy))
    ]
    written_inputs, written_outside = plan.written_inputs, plan.written_outside
    no_results: list[Any] = [None] * plan.output_count

    def run(arrays: Sequence[Any]) -> list[Any]:
        stream, results = current_stream(), no_results.copy()
        with lock:
            if stream or queue.last_stream != 0:
                queue.enter(stream)
            try:
                for index, binding, load_one in bound_inputs:
                    address = arrays[index].data_ptr()
                    if address % ALIGNMENT or (unbindable and unbindable.touches(address, address + 1)):
                        load_one(arrays, stream)  # type: ignore[misc]
                        address = binding.home
                    if address != binding.address:
                        binding.move(address)
                if load:
                    load(arrays, stream)
                for output in bound_outputs:
                    block = output.allocate()
                    # A caller that drops each result before the next call gets the same memory again.
                    if (address := block.data_ptr()) != output.binding.address:
                        output.binding.move(address)
                    if output.position is None:
                        output.hand_out(block, results)
                    else:
                        results[output.position] = block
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
        if written_inputs or written_outside:
            # Autograd relies on these counts to notice that a saved tensor was overwritten.
            private.increment_versions([*written_outside, *(arrays[index] for index in written_inputs)])
        return results

    return run
