"""Following a plain call's ops, to learn what a capture of it must prepare for."""

import contextlib
import re
import sys
from collections.abc import Iterable, Sequence, Set
from types import FrameType, ModuleType
from typing import Any

import torch

from graphreplay.backend import call_observed
from graphreplay.frameworks.torch import (
    attention,
    checked_ops,
    checks,
    fft_plans,
    private,
    private_autograd,
    recurrent,
    triton,
)
from graphreplay.frameworks.torch.ambient import AskedSettings
from graphreplay.frameworks.torch.attention_calls import ATTENTION, AttentionCall
from graphreplay.frameworks.torch.interception import Interceptor, proceed
from graphreplay.frameworks.torch.ops import OpInfo, Step, step_of, tensors_in
from graphreplay.frameworks.torch.tensors import is_dense
from graphreplay.ir.source import site_here
from graphreplay.reasons import Origin, Reason, Refusals, is_plumbing, origin_of_frame, reason_here
from graphreplay.runtime.external.libraries import ExternalLibraries
from graphreplay.runtime.hints import CaptureHints

_GENERATOR_STATE = {"manual_seed", "seed", "initial_seed", "set_state", "get_state", "set_offset", "get_offset"}
_GENERATOR_HELPERS = ("torch.random", "torch.cuda.random", "torch.cuda", "contextlib")
# These launch on the current stream, and take addresses also to look at their alignment.
_TRUSTED_PACKAGES = ("torch", "triton", "transformers")
_ARRAY_INTERFACES = ("__cuda_array_interface__", "__dlpack__")
# These read settings, choose their ops by them, or enter compiled code, which may have done either.
_CONSULTS_SETTINGS = re.compile("blas|cudnn|sdp|attention|precision|rnn|lstm|gru|eval_frame")
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
# Their functions pass a call on in the same way in a capture.
_THIN_MODULES = ("torch._tensor", "torch.functional", "torch._jit_internal", "torch.cuda", "torch.cuda.streams")
_MOST_KEPT_VALUES = 1 << 16  # of a copy to the host, from which a capture guesses how the call goes on
_STATISTICS_OUTSIDE = "Read or reset them outside the graphed function."


class OpTracer:
    """Sees each op in a dispatch mode, and each C function through the observer. With `stop`, a refusal raises."""

    def __init__(self, device_type: str, stop: bool = False) -> None:
        self.device_type = device_type
        self.found, self.refuse = CaptureHints(), Refusals(stop)
        self.libraries, self.settings = ExternalLibraries(self.found), AskedSettings()
        self.interceptor = Interceptor()
        self.only_dense_math = True
        self._fresh: set[int] = set()  # the ids of the storages that the call made
        self.stashes_generators = self._in_compiled_code = self._in_constructor = False

    def __enter__(self) -> object:
        with contextlib.ExitStack() as exits:
            self.begin(exits)
            self.exits = exits.pop_all()
        return self

    def begin(self, exits: contextlib.ExitStack) -> None:
        # On autograd's own threads a backward pass would escape the observer and the graph's pool.
        exits.enter_context(torch.autograd.set_multithreading_enabled(False))
        # Made here and dropped on exit, since it refers back to this tracer.
        self._mode = exits.enter_context(private.DispatchMode(self._dispatch))
        exits.callback(delattr, self, "_mode")
        exits.callback(self.interceptor.after)

    def __exit__(self, *error: Any) -> None:
        self.exits.close()
        found = self.found
        found.has_run, found.keeps_history = True, found.builds_history and not found.accumulates
        if found.uses_foreign_code or found.device is None:
            self.libraries.suspect_the_named()
        self.refuse.first = self.refuse.first or self.libraries.objection_to_names() or self.settings.objection()
        fft_plans.note_unseen(found)

    def suspended(self) -> contextlib.AbstractContextManager[object]:
        return private.without_mode(self._mode)

    def is_fresh(self, tensor: torch.Tensor) -> bool:
        return private.storage_id(tensor) in self._fresh

    def may_have_made(self, array: Any) -> bool:
        return not (isinstance(array, torch.Tensor) and is_dense(array)) or self.is_fresh(array)

    def idleness(self, arrays: Sequence[Any]) -> Reason | None:
        found = self.found
        if found.device is not None or found.has_external or any(x.device.type == self.device_type for x in arrays):
            return None
        return reason_here("no_gpu_work", "it does no GPU work")

    # Code that is no op

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        self.refuse.add(self.libraries.note(modules, arrays, names))
        # Once foreign code may run, it may be that of any library that the call names.
        if self.found.adapters or self.found.uses_foreign_code:
            self.libraries.suspect_the_named()
        self.note_libraries()
        if self.found.adapters:
            self.expect_foreign_code()

    def note_libraries(self) -> None:
        """The call may have reached more of other libraries, or of their arrays."""

    def expect_foreign_code(self) -> None:
        self.found.uses_foreign_code = True

    def before_internal(self, frame: FrameType) -> None:
        self.refuse.add(self.libraries.objection(frame))
        if not self._in_compiled_code and (launch := triton.launch_in(frame)) is not None:
            self.before_triton(launch)

    def before_triton(self, launch: triton.TritonLaunch) -> None:
        self.found.launches_triton = True
        self.expect_foreign_code()

    def before_builtin(self, builtin: Any, frame: FrameType) -> None:
        owner, name = builtin.__self__, builtin.__name__
        if str(frame.f_globals.get("__name__")).startswith("torch.distributed.fsdp"):
            self.refuse("collective", "FSDP moves its parameters' memory during the call")
        if self.only_dense_math and _CONSULTS_SETTINGS.search(name):
            self.only_dense_math = False
        self.settings.note(name)
        if self.device_type == "cuda" and (wait := checks.wait_in(builtin)) is not None:
            self._foresee(*wait)
        self._in_constructor = is_constructor(builtin) or builtin is torch.from_numpy
        if issubclass(type(owner), torch.Tensor):
            self.before_method(owner, name)
        elif builtin is ATTENTION:
            self.before_attention()
        elif name == "run_backward":
            self.before_backward(frame)
        elif type(owner) is torch.Generator and name in _GENERATOR_STATE:
            if _is_checkpointing(frame):
                self.stashes_generators = True
            else:
                self.refuse("generator_state", f"it reads or sets a generator's state with {name}()")
        elif private.MEMORY_STATISTICS.fullmatch(name):
            self.refuse.add(reason_here("opaque_state", "it uses the memory statistics", _STATISTICS_OUTSIDE))
        elif name == private.SWITCH_CACHING:
            self.refuse("ambient", "it switches the allocator's cache on or off")
        elif name.startswith("_to_dlpack"):
            self.expect_foreign_code()
        elif is_extension_function(builtin):
            self.found.uses_foreign_code = True

    def before_attention(self) -> None:
        self.interceptor.intercept(ATTENTION, self._note_attention)

    def _note_attention(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.found.attention_calls.append(AttentionCall(*args, **kwargs).described())
        return proceed(function, *args, **kwargs)

    def before_backward(self, frame: FrameType) -> None:
        request = private_autograd.backward_request(frame)
        self.found.accumulates |= request is not None and request.accumulates

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        if name in ("tolist", "numpy"):
            self.found.reads_on_host = True
            # In rehearsal, no op shows such a read.
            if self.device_type == "cpu" and is_dense(tensor) and not private_autograd.is_batched(tensor):
                self._note_read(tensor)
        if name == "data_ptr" and not called_by_trusted_code():
            self.found.uses_foreign_code = True
            self.found.takes_addresses |= _caller().f_code.co_name not in _ARRAY_INTERFACES
            self.libraries.suspect_the_named()
            self.note_libraries()

    def after_builtin(self, builtin: Any) -> None:
        self._in_constructor = False
        self.interceptor.after(builtin)

    def before_compiled(self, written: Sequence[Any]) -> None:
        self.found.runs_compiled_code = self._in_compiled_code = True
        self._note_writes(written)

    def after_compiled(self) -> None:
        self._in_compiled_code = False

    # Ops

    def _dispatch(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(overload, private.OpOverload):
            self.refuse("capture_failed", f"it calls the higher-order op {overload.name()}")
            return overload(*args, **kwargs)
        step = step_of(overload, args, kwargs, self.device_type)
        op, tensors, found = step.op, step.tensors, self.found
        if not all(map(is_dense, tensors)):
            self.refuse_tensor(op)
            return overload(*args, **kwargs)
        if op.is_composite:
            with self._mode:
                if op.is_foreign:
                    return call_observed(private.decompose, overload, *args, **kwargs)
                return private.decompose(overload, *args, **kwargs)
        if op.name == private.FLATTEN_WEIGHTS and (weights := recurrent.flat_weights(step)) is not None:
            return weights

        if (checked := checked_ops.passing(step, self._mode, self.device_type)) is not None:
            with self._mode:
                return checked()

        self._note(step)
        result = self.execute(step)
        found.reads_on_host |= op.reads_on_host
        if op.reads_on_host and step.gives_a_value(self.device_type):
            found.reads.setdefault(site_here(), []).append(result)
        elif step.downloads:
            self._note_read(result)
        if op.name.startswith("_foreach"):
            # These count their writes in their kernels, which beneath a mode they fail to do.
            private.increment_versions(step.written)
        outputs = tensors_in([result])
        if not all(map(is_dense, outputs)):
            self.refuse_tensor(op)
            return result
        given = () if op.name == "lift_fresh" else set(map(private.storage_id, tensors))
        self.note_made([each for each in outputs if private.storage_id(each) not in given])
        if found.device is None:
            found.device = next((x.device for x in (*tensors, *outputs) if x.device.type == self.device_type), None)
        return result

    def _note_read(self, values: torch.Tensor) -> None:
        with private.untraced(), private.unobserved():
            kept = values.detach().clone() if values.numel() <= _MOST_KEPT_VALUES else None
        self.found.reads.setdefault(site_here(), []).append(kept)

    def _note(self, step: Step) -> None:
        op, found = step.op, self.found
        self.only_dense_math &= op.is_dense_math
        found.uses_libraries |= not op.is_simple
        found.uses_foreign_code |= op.is_foreign
        if not found.builds_history and torch.is_grad_enabled():
            found.builds_history = any(each.requires_grad for each in step.tensors)
        if "c10d" in step.overload.namespace and not op.is_collective:
            self.refuse("collective", f"it communicates with {op.name}, which a replay cannot repeat")
        if op.name == "lift_fresh" and step.args[0].dim() and not self._in_constructor:
            self.note_hidden_literal()
        if op.name.startswith("_fft_") and step.args[0].is_cuda:
            found.fft_plans_are_kept = found.fft_plans_are_kept or fft_plans.are_kept(step.args[0].get_device())
        if step.written and not op.changes_metadata:
            self._note_writes(step.written)
        if op.sizes_by_values(step.args, step.kwargs) and any(x.device.type == self.device_type for x in step.tensors):
            self._foresee(*checks.value_sized(op))
        if step.draws:
            if (
                self.device_type != "cpu"
                and all(x.is_cpu for x in step.tensors)
                and str(step.kwargs.get("device") or "cpu") == "cpu"
            ):
                self._foresee(*checks.host_draw(op))
            found.draws = True
            recurrent.note_dropout(step)
            generator = op.argument("generator", step.args, step.kwargs)
            if generator is not None and not is_among(generator, found.generators):
                found.generators.append(generator)

    def _note_writes(self, tensors: Sequence[torch.Tensor]) -> None:
        self.found.written_storages.update(private.storage_id(each) for each in tensors if not self.is_fresh(each))

    def note_made(self, tensors: list[torch.Tensor]) -> None:
        self._fresh.update(map(private.storage_id, tensors))

    def note_hidden_literal(self) -> None:
        self.found.makes_hidden_literals = True

    def refuse_tensor(self, op: OpInfo) -> None:
        self._foresee(*checks.not_dense(op))

    def _foresee(self, kind: str, message: str) -> None:
        """For what only a capture refuses. Libraries take other paths there, so only the user's own ops count."""
        if not self.refuse.stop and _is_called_by_user():
            self.refuse.foresee(kind, message)

    def execute(self, step: Step) -> Any:
        result = step.run()
        if step.op.name in attention.FORWARD and step.draws:
            attention.note_plain(result)
        elif step.op.is_foreign and not attention.may_be_seeds(result, "cpu"):
            self.found.seedless_ops.add(step.overload)
        return result


def is_among(generator: torch.Generator, others: Iterable[torch.Generator]) -> bool:
    return private.generator_id(generator) in map(private.generator_id, others)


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


def _caller() -> FrameType:
    """For use under the profile hook."""
    frame = sys._getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("graphreplay."):
        frame = frame.f_back
    return frame


def _is_called_by_user() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        origin_of_frame(frame) is Origin.OURS
        or is_plumbing(frame.f_code.co_filename)
        or frame.f_globals.get("__name__") in _THIN_MODULES
    ):
        frame = frame.f_back
    return frame is not None and origin_of_frame(frame) is Origin.USER


def called_by_trusted_code() -> bool:
    """Array interfaces hand the address on to anyone."""
    frame = _caller()
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _TRUSTED_PACKAGES and frame.f_code.co_name not in _ARRAY_INTERFACES


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
