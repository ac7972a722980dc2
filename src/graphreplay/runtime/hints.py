"""What a capture must know before it begins, and how it asks to begin again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

from graphreplay.graph.adapters import Adapter
from graphreplay.runtime.host.recorder import HostRecorder

Optimize = bool | Literal["fast"]


class Retry(BaseException):
    """The capture met something that it could have prepared for, and has added that to its hints."""


class NeedsWarmup(BaseException):
    """The call cannot be captured yet, but can be after more plain calls."""


@dataclass(eq=False)
class CaptureHints:
    """What one call was seen to do. A capture starts from those of the last warm-up call, or from none."""

    has_run: bool = False
    device: Any = None  # of its first op
    written_storages: set[int] = field(default_factory=set)  # older than the call
    draws: bool = False
    generators: list[Any] = field(default_factory=list)
    collects_garbage: bool = False
    makes_hidden_literals: bool = False  # from lists, by a way that does not show their items
    # Kernels that are not PyTorch's own.
    uses_libraries: bool = False  # such as cuBLAS, which keep a workspace
    uses_foreign_code: bool = False
    launches_triton: bool = False
    takes_addresses: bool = False  # as numbers, from which a kernel's offsets could lead anywhere
    runs_compiled_code: bool = False
    fft_plans_are_kept: Callable[[], bool] | None = None
    seedless_ops: set[Any] = field(default_factory=set)  # custom ops whose plain call returned no seed on the host
    adapters: list[Adapter] = field(default_factory=list)
    uses_raw_cuda: bool = False
    reaches_torch: bool = False
    # Autograd.
    builds_history: bool = False
    accumulates: bool = False  # gradients, in a backward pass of its own
    keeps_history: bool = False  # its results need gradients; a guess until it has been captured
    reads: dict[Any, list[Any]] = field(default_factory=dict)  # the values read on the host, by place, in order
    reads_on_host: bool = False  # any tensor, in any way
    attention_calls: list[Any] = field(default_factory=list)  # how each was made, in order
    # What only a capture finds. Libraries skip their reads on the host in one.
    has_breaks: bool = False
    calls_eagerly: bool = False
    plain_reads: set[Any] = field(default_factory=set)  # the places where a whole number can have no stand-in
    depth: int = 0  # of conditional nodes
    trained: list[Any] = field(default_factory=list)  # parameters that were reached only during the call
    arguments_overlap_state: bool = False  # and one of the two may be written
    keeps_masks: bool = False  # since not all of its attention can be called as in the plain call
    recapture_fault: str | None = None  # why the program must be launched as it was first captured
    fusion_plan: Any = None  # for the next capture, which fuses ops as the call runs them
    # Why each of the passes "fusion", "layouts" and "fast" was given up, if it was.
    given_up: dict[str, str] = field(default_factory=dict)

    def give_up(self, name: str, fault: str) -> NoReturn:
        """Asks for another capture, without this pass."""
        self.given_up[name] = fault
        raise Retry

    @property
    def has_flow(self) -> bool:
        return self.has_breaks or self.depth > 0

    @property
    def has_external(self) -> bool:
        return bool(self.adapters) or self.uses_raw_cuda

    @property
    def may_get_trials(self) -> bool:
        """Foreign kernels get none unless their library can say what they write."""
        return not self.has_flow and (not self.uses_foreign_code or self.launches_triton or bool(self.adapters))


class CaptureRequest(NamedTuple):
    arguments: Sequence[Any]  # the call's arrays
    pinned: set[int]  # the positions of those that are used in place
    reached: Sequence[Any]  # the guarded arrays. The list grows as the call goes on.
    hints: CaptureHints  # the capture may add to them, and raise Retry
    optimize: Optimize
    short_trials: bool  # for a function that will have many graphs
    host: HostRecorder
