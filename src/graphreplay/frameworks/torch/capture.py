"""The rules for what a call may do while it is captured, on a GPU or in rehearsal."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphreplay import passes
from graphreplay.backend import NeedsWarmup, Retry
from graphreplay.frameworks.torch import attention, literals, private
from graphreplay.frameworks.torch.arrays import has_attributes, is_dense, on_storage
from graphreplay.frameworks.torch.backups import Views
from graphreplay.frameworks.torch.capturing import this_thread
from graphreplay.frameworks.torch.extents import has_gaps
from graphreplay.frameworks.torch.folding import Folding
from graphreplay.frameworks.torch.inputs import Inputs
from graphreplay.frameworks.torch.ops import Op, tensors_in
from graphreplay.frameworks.torch.tracing import Step, Tracer, belongs_to_torch, is_constructor
from graphreplay.frameworks.torch.training import collectives, parallel
from graphreplay.frameworks.torch.training.rules import AutogradRules
from graphreplay.reasons import Reason, Refusal, reason_here, stack_places

# These read sizes out of integer tensors with no op, from this argument on.
_SIZE_READERS = {"ctc_loss": 2} | dict.fromkeys(
    ("tensor_split", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"), 1
)


class _Interceptor(TorchFunctionMode):
    """Shows the arguments of one C function. PyTorch leaves its fast paths under such a mode, so it lasts no longer."""

    def __init__(self, name: str, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        self.name, self._handle = name, handle

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(function, args, kwargs or {})


private.never_compile(_Interceptor.__torch_function__.__code__)


class Capture(Tracer):
    def __init__(
        self,
        device: torch.device,
        arrays: Sequence[torch.Tensor],
        pinned: set[int],
        reached: Sequence[torch.Tensor],
        hints: Tracer | None,
        optimize: bool,
    ) -> None:
        super().__init__(device.type)
        self.target, self.optimize, self.arrays = device, optimize, arrays
        self.hints = hints or Tracer(device.type)
        self.hints.uses_libraries |= hints is None
        folds = optimize and "folding" in passes.ENABLED and self.hints.can_fold and not self.hints.uses_foreign_code
        self.folding = Folding(device) if folds and not self.hints.has_flow else None
        self.kept: list[object] = []
        self._written_views = Views()
        self.overwritten_inputs: set[int] = set()  # of which an op wrote every element
        self._reached = {private.storage_id(each) for each in reached if is_dense(each)}
        # An input that shares memory with written state cannot be copied.
        shared = self._reached & self.hints.written_storages
        pinned = pinned | {index for index, array in enumerate(arrays) if private.storage_id(array) in shared}
        self.inputs = Inputs(arrays, pinned, device)
        self.static_inputs = self.inputs.static_inputs
        # Older memory that ops used: a tensor on it, and where in the code that was.
        self.outside: dict[int, tuple[torch.Tensor, list[tuple[str, int]]]] = {}
        self.host_memory: dict[int, Any] = {}  # NumPy's storages, held so that no other gets their ids
        self._interceptor: _Interceptor | None = None
        self._exits = contextlib.ExitStack()
        self.communicates = False
        self.dtypes: set[torch.dtype] = set()
        self._is_warm = self.hints.device is not None
        self._autograd = AutogradRules(self.hints, arrays, self.inputs, reached)
        self._versions = {id(each): private.version_of(each) for each in (*reached, *self.static_inputs)}
        self._used_inputs: set[int] = set()
        self._parallel: dict[int, Any] = {}
        self._buckets: list[torch.Tensor] = []
        self._seeing_literals = contextlib.ExitStack()
        self.has_attention_seeds = False
        self.hidden_seeds: Reason | None = None  # the objection, should plain code come to use them

    def begin(self, exits: contextlib.ExitStack) -> None:
        raise NotImplementedError

    def admit(self, step: Step) -> bool:
        """Refuse an op that cannot be captured. False if it can just run, because it queues no device work."""
        raise NotImplementedError

    def record(self, step: Step) -> Any:
        raise NotImplementedError

    def call_between(self, call: Callable[[], None]) -> None:
        """Each replay makes this call here, after all that was recorded so far and before all that follows."""
        raise NotImplementedError

    def run(self, step: Step) -> Any:
        result = step.run()
        if not all(map(is_dense, tensors_in([result]))):
            self.refuse_tensor(step.op)
        return result

    def welcome(self, reached: set[Any]) -> None:
        """A backward pass is about to reach these accumulators."""

    def run_now(self, step: Step) -> Any:
        """Run an op once, outside the graph."""
        raise NotImplementedError

    def explain(self, error: Exception) -> tuple[str, str] | None:
        if isinstance(error, torch.OutOfMemoryError):
            return "out_of_memory", "capturing it ran out of memory"
        if "leaf Variable that requires grad" in str(error):
            return "gradients", "it writes in place to an older tensor that needs a gradient"
        return None

    def __enter__(self) -> object:
        with contextlib.ExitStack() as exits:
            # A cached cast would be read at an address that autocast frees, or be cached without its values.
            torch.clear_autocast_cache()
            exits.callback(torch.clear_autocast_cache)
            exits.callback(self._restore_settings)
            exits.callback(parallel.settle_all, self._parallel.values())
            self._autograd.begin(exits)
            self.begin(exits)
            exits.callback(setattr, this_thread, "recording", False)
            this_thread.recording = True
            exits.enter_context(private.visible_literals())
            exits.enter_context(self._seeing_literals)
            self._see_literals()
            super().__enter__()
            exits.push(super().__exit__)
            exits.callback(self.after_builtin, None)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)

    def after_call(self) -> None:
        pass

    def _restore_settings(self) -> None:
        self.refusal = self.refusal or self.setting_left_changed()
        self.settings.restore()

    def _see_literals(self) -> None:
        if self.hints.makes_hidden_literals:
            on_read = functools.partial(self.before_host_read, how="a list of tensors, as an index or for a new tensor")
            self._seeing_literals.enter_context(literals.hidden_reads(on_read))

    def note_hidden_literal(self) -> None:
        if not self.hints.makes_hidden_literals:
            self.hints.makes_hidden_literals = True
            raise Retry(self.hints)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        # Or the wrapped methods would pass for the call's own assignments.
        was_seeing = literals.is_reporting()
        self._seeing_literals.close()
        try:
            with super().suspended():
                yield
        finally:
            if was_seeing:
                self._see_literals()

    def decline(self, reason: Reason) -> None:
        super().decline(reason)
        assert self.refusal is not None
        raise Refusal(self.refusal)

    def refuse_tensor(self, op: Op) -> None:
        self.refuse("unsupported_tensor", f"{op.name} works on a sparse, nested or quantized tensor")

    def before_backward(self, frame: FrameType) -> None:
        self.welcome(self._autograd.before_backward(private.backward_request(frame), self.fresh))

    def before_builtin(self, builtin: Any, frame: FrameType) -> None:
        super().before_builtin(builtin, frame)
        self._autograd.before_builtin(builtin.__name__)
        if private.is_materializing(frame):
            raise NeedsWarmup
        module = private.parallel_module_of(frame)
        if module is not None and id(module) not in self._parallel:
            parallel.prepare(module, self.hints.accumulates if self._is_warm else None)
            self._parallel[id(module)] = module
        if is_constructor(builtin):
            self.intercept(builtin, self._construct)
        elif builtin.__name__.startswith("_to_dlpack") and getattr(frame.f_locals.get("self"), "is_cpu", False):
            self.before_host_read(frame.f_locals["self"], "DLPack")
        elif builtin.__name__ in _SIZE_READERS and belongs_to_torch(builtin):
            self.intercept(builtin, self._read_sizes)

    def intercept(self, builtin: Any, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        if self._interceptor is None:
            self._interceptor = _Interceptor(builtin.__name__, handle).__enter__()  # type: ignore[no-untyped-call]

    def after_builtin(self, builtin: Any) -> None:
        super().after_builtin(builtin)
        if self._interceptor is not None and (builtin is None or builtin.__name__ == self._interceptor.name):
            interceptor, self._interceptor = self._interceptor, None
            interceptor.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _construct(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`torch.tensor([x[0], x[1]])` reads its items on the host, out of a dispatch mode's sight."""
        for tensor in tensors_in(value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple)):
            self.before_host_read(tensor, f"{function.__name__}() on a list of tensors")
        return function(*args, **kwargs)

    def _read_sizes(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in((*args[_SIZE_READERS[function.__name__] :], *kwargs.values())):
            if tensor.dtype in (torch.int32, torch.int64):
                self.before_host_read(tensor, f"{function.__name__}()")
        return function(*args, **kwargs)

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        super().before_method(tensor, name)
        if name in ("tolist", "numpy", "apply_", "map_", "map2_"):
            self.before_host_read(tensor, f"{name}()")
        elif name == "storage_offset" and is_dense(tensor) and private.storage_id(tensor) in self.inputs.members:
            self.refuse("tensor_metadata", "it asks where an argument lies in its storage")

    def note_writes(self, tensors: Sequence[torch.Tensor]) -> None:
        super().note_writes(tensors)
        for tensor in tensors:
            if private.storage_id(tensor) not in self.fresh:
                self._written_views.add(tensor)

    def note_made(self, tensors: list[torch.Tensor]) -> None:
        super().note_made(tensors)
        self.dtypes.update(each.dtype for each in tensors)
        if self.hints.keeps_history:
            self._autograd.saving.note(tensors)

    def before_host_read(self, tensor: torch.Tensor, how: str) -> None:
        self.refuse("host_read", f"it reads a device value on the host with {how}, which a replay would freeze")

    def note_used(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = private.storage_id(tensor)
            if storage in self.inputs.members:
                self._used_inputs.add(storage)
            elif storage not in self.fresh and storage not in self.outside:
                places = [] if storage in self._reached else stack_places(sys._getframe())
                self.outside[storage] = tensor, places
                if places and self._parallel and parallel.is_reducer_at_work():
                    self._buckets.append(tensor)

    def check_handed_out(self, tensors: Sequence[torch.Tensor], verb: str) -> None:
        """For tensors that each replay must make anew."""
        for tensor in tensors:
            if type(tensor) is not torch.Tensor or not is_dense(tensor) or tensor.is_neg() or has_attributes(tensor):
                self.refuse("unsupported_tensor", f"it {verb} a tensor subclass, or a tensor with attributes")
            if tensor.device != self.target:
                self.refuse("cpu_tensor", f"it {verb} a new tensor on {tensor.device}")
            if private.storage_id(tensor) in self.host_memory:
                self.refuse("host_array", f"it {verb} a view of a host array")

    def execute(self, step: Step) -> Any:
        op, members = step.op, self.inputs.members
        if op.name == "lift_fresh":
            if step.args[0].is_cpu and not step.args[0].untyped_storage().resizable():
                self.host_memory[private.storage_id(step.args[0])] = step.args[0].untyped_storage()
            return self.perform(step)
        self.note_used(step.tensors)
        for tensor in step.written:
            storage = private.storage_id(tensor)
            if storage not in self.fresh:
                self._autograd.saving.note_write()
            if storage in self.host_memory:
                self.refuse("host_array", f"{op.name} writes to a host array")
            if storage not in self.fresh and _reshapes(step, tensor) and not self._is_new_view(tensor):
                self.refuse(
                    "tensor_metadata", f"{op.name} changes the shape or storage of a tensor that outlives the call"
                )
            if (
                storage not in self.fresh
                and torch.is_grad_enabled()
                and not (op.writes_statistics or op.is_collective)
                and any(each.requires_grad for each in step.tensors)
            ):
                self.refuse(
                    "gradients", f"{op.name} writes a value that needs a gradient to a tensor that outlives the call"
                )
            if op.writes_every_element and storage in members:
                self.overwritten_inputs.update(self.inputs.covered_by(tensor))
        self.has_attention_seeds |= op.name in attention.FORWARD and op.draws(step.args, step.kwargs)
        restrides_input = op.name == "as_strided" and private.storage_id(step.args[0]) in members
        if restrides_input and (
            has_gaps(step.args[0]) or op.argument("storage_offset", step.args, step.kwargs) is not None
        ):
            self.refuse("tensor_metadata", "as_strided may reach beyond an argument's own elements")
        result = self.perform(step)
        if op.is_foreign and step.overload not in self.hints.seedless_ops and attention.may_be_seeds(result, "cuda"):
            message = f"{op.name} may return the seed of an attention's dropout, which a capture moves to the device"
            self.hidden_seeds = self.hidden_seeds or reason_here("foreign_code", message, attention.FIX)
        return result

    def perform(self, step: Step) -> Any:
        """Fold the op, or record it."""
        folding = self.folding
        if not self.admit(step):
            return step.run()
        if folding is None:
            return self._record_or_defer(step)
        if folding.can_fold(step):
            result = self.run_now(step)
            folding.add(result)
            return result
        for tensor in folding.note_recorded(step):
            self._reset_on_each_replay(tensor.untyped_storage())
        result = self._record_or_defer(step)
        folding.forget(step, result)
        return result

    def _record_or_defer(self, step: Step) -> Any:
        if step.op.name == "convolution_backward" and self.optimize and all(step.args[-1][:2]):
            # Apart, the weight's gradient can overlap the rest of the backward pass.
            masks = [True, False, False], [False, *step.args[-1][1:]]
            first, second = (self.record(step._replace(args=(*step.args[:-1], mask))) for mask in masks)
            return first[0], *second[1:]
        if not step.op.is_collective:
            return self.record(step)
        self.communicates = True
        self.call_between(collectives.Collective(step))
        return collectives.pretend(step)

    def _reset_on_each_replay(self, storage: Any) -> None:
        contents = on_storage(storage, torch.uint8, 0, (storage.nbytes(),), (1,))
        first_value = self.run_now(self.step(torch.ops.aten.clone.default, (contents,), {}))
        self.kept.append(first_value)
        self.record(self.step(torch.ops.aten.copy_.default, (contents, first_value), {}))

    def _is_new_view(self, tensor: torch.Tensor) -> bool:
        """Reshaping a temporary view is harmless. If it is not temporary, the checks after the call notice."""
        return private.is_view(tensor)

    def refuse_host_dependence(self, step: Step) -> None:
        op = step.op
        if op.reads_on_host:
            self.before_host_read(step.tensors[0], "item() or a test of its truth" if "scalar" in op.name else op.name)
        if op.sizes_by_values(step.args, step.kwargs):
            self.refuse("dynamic_shape", f"the shape that {op.name} works with depends on the values in a tensor")


def _reshapes(step: Step, tensor: torch.Tensor) -> bool:
    """An `out=` argument with no elements is about to be resized."""
    resized = tensor.numel() == 0 and any(tensor is each for each in step.kwargs.values())
    return step.op.changes_metadata or resized
