"""Following a plain call's ops, to learn what a capture of it must prepare for."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Sequence, Set
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from graphreplay.backend import watched
from graphreplay.frameworks.adapted.guests import Guests
from graphreplay.frameworks.torch import attention, fft_plans, private, triton
from graphreplay.frameworks.torch.arrays import is_dense
from graphreplay.frameworks.torch.flow import reads
from graphreplay.frameworks.torch.ops import Op, op_of, tensors_in
from graphreplay.frameworks.torch.settings import AskedSettings
from graphreplay.reasons import Reason, reason_here

_GENERATOR_STATE = {"manual_seed", "seed", "initial_seed", "set_state", "get_state", "set_offset", "get_offset"}
_GENERATOR_HELPERS = ("torch.random", "torch.cuda.random", "torch.cuda", "contextlib")
# These launch on the current stream, and take addresses also to look at their alignment.
_TRUSTED_PACKAGES = ("torch", "triton", "transformers")
# These read settings, choose their ops by them, or enter compiled code, which may have done either.
_CONSULTS_SETTINGS = re.compile("cudnn|sdp|attention|precision|rnn|lstm|gru|eval_frame")
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
_STATISTICS_OUTSIDE = "Read or reset them outside the graphed function."


def frozen(value: Any) -> Any:
    """Like a kernel's argument: the same memory, whatever later happens to the tensor that named it."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    return [frozen(each) for each in value] if isinstance(value, list | tuple) else value


class Step(NamedTuple):
    """One op about to run."""

    overload: Any
    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]
    written: list[torch.Tensor]

    def run(self) -> Any:
        if self.op.is_foreign:
            return watched(self.overload, *self.args, **self.kwargs)
        return self.overload(*self.args, **self.kwargs)


class Tracer:
    """Storages are known by their ids. One is fresh if the call made it."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.refusal: Reason | None = None
        self.device: torch.device | None = None
        self.guests, self.has_run = Guests(), False
        self.fresh: set[int] = set()
        self.written_storages: set[int] = set()
        self.draws = False
        self.generators: list[torch.Generator] = []
        self.uses_libraries = False
        self.uses_foreign_code = False
        self.runs_compiled_code = False
        self.builds_history = False
        self.accumulates = False  # gradients, in a backward pass of its own
        self.keeps_history = False  # its results need gradients; a guess until it has been captured
        self.trained: list[torch.Tensor] = []  # found only during an earlier capture
        self._stashes_generators = False
        self.can_fold = True
        self.collects = False
        self.only_dense_math = True
        self.settings = AskedSettings()
        self.fft_plans_are_kept: Callable[[], bool] | None = None
        self.seedless_ops: set[Any] = set()  # custom ops whose plain call returned no seed on the host
        self.makes_hidden_literals = False  # from lists, by a way that does not show their items
        self.in_compiled_code = self._in_constructor = False
        self.reads: dict[reads.Site, list[Any]] = {}  # the values that were read on the host, in order
        # What only a capture finds, since libraries skip their reads in one.
        self.is_cut = self.calls_eagerly = False
        self.depth = 0  # of conditional nodes

    def __enter__(self) -> object:
        with contextlib.ExitStack() as exits:
            # On autograd's own threads a backward pass would escape the observer and the graph's pool.
            exits.enter_context(torch.autograd.set_multithreading_enabled(False))
            # Made here and dropped on exit, since it refers back to this tracer.
            self._mode = exits.enter_context(private.DispatchMode(self._dispatch))
            exits.callback(delattr, self, "_mode")
            self._modes = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._modes.close()
        self.keeps_history = self.builds_history and not self.accumulates
        self.after_call()

    def after_call(self) -> None:
        self.has_run = True
        if self.uses_foreign_code or self.device is None:
            self.suspect_guests()
        self.refusal = self.refusal or self.guests.objection_to_names() or self.setting_left_changed()
        self.note_fft_plans()
        self.guests.forget_arrays()

    def setting_left_changed(self) -> Reason | None:
        changed = self.settings.left_changed()
        return reason_here("ambient", f"it leaves the setting '{changed[0]}' changed") if changed else None

    def note_fft_plans(self) -> None:
        """A custom op or an extension may run a transform unseen."""
        device = self.device
        if (
            self.uses_foreign_code
            and device is not None
            and device.type == "cuda"
            and private.fft_plan_count(device.index)
        ):
            self.fft_plans_are_kept = self.fft_plans_are_kept or fft_plans.are_kept(device.index)

    @property
    def has_flow(self) -> bool:
        return self.is_cut or self.depth > 0

    def suspended(self) -> contextlib.AbstractContextManager[object]:
        return private.without_mode(self._mode)

    def refuse(self, kind: str, message: str) -> None:
        self.decline(self.refusal or reason_here(kind, message))

    def decline(self, reason: Reason) -> None:
        self.refusal = self.refusal or reason

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        if (reason := self.guests.note(modules, arrays, names)) is not None:
            self.decline(reason)
        if self.guests.adapters or self.uses_foreign_code:
            self.suspect_guests()
        if self.guests.adapters:
            self.expect_foreign_code()

    def suspect_guests(self) -> None:
        """Once foreign code may run, it may be that of any library that the call names."""
        self.guests.suspect_the_named()

    def before_internal(self, frame: FrameType) -> None:
        if (reason := self.guests.objection(frame)) is not None:
            self.decline(reason)
        if not self.in_compiled_code and (launch := triton.launch_in(frame)) is not None:
            self.before_triton(launch)

    def before_triton(self, launch: triton.Launch) -> None:
        self.expect_foreign_code()

    def expect_foreign_code(self) -> None:
        self.uses_foreign_code = True

    def may_have_made(self, array: Any) -> bool:
        return not (isinstance(array, torch.Tensor) and is_dense(array)) or private.storage_id(array) in self.fresh

    def idleness(self, arrays: Sequence[Any]) -> Reason | None:
        if self.device is not None or self.guests or any(array.device.type == self.device_type for array in arrays):
            return None
        return reason_here("no_gpu_work", "it does no GPU work")

    def before_builtin(self, builtin: Any, frame: FrameType) -> None:
        owner, name = builtin.__self__, builtin.__name__
        if str(frame.f_globals.get("__name__")).startswith("torch.distributed.fsdp"):
            self.refuse("collective", "FSDP moves its parameters' memory during the call")
        if self.only_dense_math and _CONSULTS_SETTINGS.search(name):
            self.only_dense_math = False
        self.settings.note(name)
        self._in_constructor = is_constructor(builtin) or builtin is torch.from_numpy
        if issubclass(type(owner), torch.Tensor):
            self.before_method(owner, name)
        elif name == "run_backward":
            self.before_backward(frame)
        elif type(owner) is torch.Generator and name in _GENERATOR_STATE:
            if _is_checkpointing(frame):
                self._stashes_generators = True
                self._check_stash()
            else:
                self.refuse("generator_state", f"it reads or sets a generator's state with {name}()")
        elif private.MEMORY_STATISTICS.fullmatch(name):
            self.decline(reason_here("opaque_state", "it uses the memory statistics", _STATISTICS_OUTSIDE))
        elif name == private.SWITCH_CACHING:
            self.refuse("ambient", "it switches the allocator's cache on or off")
        elif name.startswith("_to_dlpack"):
            self.expect_foreign_code()
        elif is_extension_function(builtin):
            self.uses_foreign_code = True

    def _check_stash(self) -> None:
        """A checkpoint rewinds the generators, which changes nothing unless the call draws."""
        if self._stashes_generators and self.draws:
            self.refuse("generator_state", "it draws random numbers, and a checkpoint inside it rewinds the generator")

    def before_backward(self, frame: FrameType) -> None:
        request = private.backward_request(frame)
        self.accumulates |= request is not None and request.accumulates

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        if name == "data_ptr" and not called_by_trusted_code():
            self.uses_foreign_code = True
            self.suspect_guests()

    def after_builtin(self, builtin: Any) -> None:
        self._in_constructor = False

    def before_compiled(self, written: Sequence[Any]) -> None:
        # Its kernels take their arguments with no op, so a constant could be freed or written unseen.
        self.can_fold, self.runs_compiled_code, self.in_compiled_code = False, True, True
        self.note_writes(written)

    def after_compiled(self) -> None:
        self.in_compiled_code = False

    def note_writes(self, tensors: Sequence[torch.Tensor]) -> None:
        self.written_storages.update(set(map(private.storage_id, tensors)) - self.fresh)

    def step(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        op = op_of(overload, self.device_type)
        return Step(overload, op, args, kwargs, tensors_in((*args, *kwargs.values())), op.writes(args, kwargs))

    def _dispatch(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(overload, private.OpOverload):
            self.refuse("capture_failed", f"it calls the higher-order op {overload.name()}")
            return overload(*args, **kwargs)
        step = self.step(overload, args, kwargs)
        op, tensors = step.op, step.tensors
        if not all(map(is_dense, tensors)):
            self.refuse_tensor(op)
            return overload(*args, **kwargs)
        if op.is_composite:
            with self._mode:
                if op.is_foreign:
                    return watched(private.decompose, overload, *args, **kwargs)
                return private.decompose(overload, *args, **kwargs)

        self._note(step)
        result = self.execute(step)
        if op.reads_on_host and reads.gives_a_value(op, tensors, self.device_type):
            self.reads.setdefault(reads.site_here(), []).append(result)
        if op.name.startswith("_foreach"):
            # These count their writes in their kernels, which beneath a mode they fail to do.
            private.increment_versions(step.written)
        outputs = tensors_in([result])
        if not all(map(is_dense, outputs)):
            self.refuse_tensor(op)
            return result
        given = () if op.name == "lift_fresh" else set(map(private.storage_id, tensors))
        self.note_made([each for each in outputs if private.storage_id(each) not in given])
        if self.device is None:
            self.device = next(
                (each.device for each in (*tensors, *outputs) if each.device.type == self.device_type), None
            )
        return result

    def note_made(self, tensors: list[torch.Tensor]) -> None:
        self.fresh.update(map(private.storage_id, tensors))

    def refuse_tensor(self, op: Op) -> None:
        """Only a hint in a plain call: libraries take other paths under capture."""

    def _note(self, step: Step) -> None:
        op = step.op
        self.only_dense_math &= op.is_dense_math
        self.uses_libraries |= not op.is_simple
        self.uses_foreign_code |= op.is_foreign
        if not self.builds_history and torch.is_grad_enabled():
            self.builds_history = any(each.requires_grad for each in step.tensors)
        if "c10d" in step.overload.namespace and not op.is_collective:
            self.refuse("collective", f"it communicates with {op.name}, which a replay cannot repeat")
        if op.name == "lift_fresh" and step.args[0].dim() and not self._in_constructor:
            self.note_hidden_literal()
        if op.name.startswith("_fft_") and step.args[0].is_cuda:
            self.fft_plans_are_kept = self.fft_plans_are_kept or fft_plans.are_kept(step.args[0].get_device())
        if not op.changes_metadata:
            self.note_writes(step.written)
        if op.draws(step.args, step.kwargs):
            self.draws = True
            self._check_stash()
            generator = op.argument("generator", step.args, step.kwargs)
            if generator is not None and not any(private.same_generator(generator, each) for each in self.generators):
                self.generators.append(generator)

    def note_hidden_literal(self) -> None:
        self.makes_hidden_literals = True

    def execute(self, step: Step) -> Any:
        result = step.run()
        if step.op.name in attention.FORWARD and step.op.draws(step.args, step.kwargs):
            attention.note_plain(result)
        elif step.op.is_foreign and not attention.may_be_seeds(result, "cpu"):
            self.seedless_ops.add(step.overload)
        return result


def belongs_to_torch(builtin: Any) -> bool:
    return issubclass(type(builtin.__self__), torch.Tensor) or builtin is vars(torch).get(builtin.__name__)


def is_constructor(builtin: Any) -> bool:
    return builtin.__name__ in _CONSTRUCTORS and belongs_to_torch(builtin)


def _is_checkpointing(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") in _GENERATOR_HELPERS:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def is_extension_function(builtin: Any) -> bool:
    """Whether it is a pybind11 function from outside PyTorch: the usual way to ship a kernel."""
    owner = builtin.__self__
    if type(owner) is ModuleType or not type(owner).__name__.startswith(("PyCapsule", "pybind11")):
        return False
    return str(builtin.__module__).partition(".")[0] not in (*_TRUSTED_PACKAGES, "optree")


def called_by_trusted_code() -> bool:
    """For use under the profile hook. Array interfaces hand the address on to anyone."""
    frame = sys._getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("graphreplay."):
        frame = frame.f_back
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _TRUSTED_PACKAGES and frame.f_code.co_name not in ("__cuda_array_interface__", "__dlpack__")


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
