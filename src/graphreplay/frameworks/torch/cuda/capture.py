"""What a CUDA capture allows of each op, and of code that launches kernels by itself."""

import gc
from collections.abc import Iterable, Sequence, Set
from types import FrameType
from typing import Any

import torch

from graphreplay.backend import NeedsWarmup, Retry
from graphreplay.driver import streams
from graphreplay.frameworks.adapted.supervision import explanation
from graphreplay.frameworks.torch import compiled, private, triton
from graphreplay.frameworks.torch.backups import whole_of
from graphreplay.frameworks.torch.cuda import accumulators
from graphreplay.frameworks.torch.cuda.sessions import CudaSessions
from graphreplay.frameworks.torch.tracing import (
    Step,
    called_by_trusted_code,
    is_extension_function,
)
from graphreplay.graph.pictures import Label
from graphreplay.ir.picture import source_here

_WAITS = {"_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache"}
_STREAM_WAITS = {"synchronize", "query", "elapsed_time"}
_UPLOADERS = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}


class CudaCapture(CudaSessions):
    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._for_real():
            uploaded = tensor.to(self.target)
        self.kept.append(uploaded)
        return uploaded

    def _back_up(self, tensor: torch.Tensor) -> None:
        storage = private.storage_id(tensor)
        if not (self._rejects_default_stream or storage in self.fresh or storage in self.inputs.members):
            with self._for_real():
                self._backups.save(whole_of(tensor))

    def expect_foreign_code(self) -> None:
        super().expect_foreign_code()
        if not self.hints.uses_foreign_code:
            self.hints.uses_foreign_code = True
            if hasattr(self, "_escapes"):
                raise Retry(self.hints)

    def note_reach(self, modules: Iterable[str], arrays: Sequence[Any], names: Set[str]) -> None:
        super().note_reach(modules, arrays, names)
        self.meet_guests()

    def suspect_guests(self) -> None:
        super().suspect_guests()
        self.meet_guests()

    def meet_guests(self) -> None:
        """They need a capture of another kind."""
        if self.hints.guests.learn_from(self.guests):
            raise Retry(self.hints)

    def before_internal(self, frame: FrameType) -> None:
        if triton.is_tuning(frame):
            raise NeedsWarmup
        super().before_internal(frame)

    def before_triton(self, launch: triton.Launch) -> None:
        super().before_triton(launch)
        stream = private.current_raw_stream(self._queue.device) if launch.stream is None else launch.stream
        if stream in streams.LEGACY_STREAMS or streams.capture_status(stream) == "none":
            self.refuse(
                "other_stream", "it launches a Triton kernel on a stream that does not wait for the current one"
            )
        if not all(each.is_cuda for each in launch.tensors):
            self.refuse("cpu_tensor", "it gives a Triton kernel a CPU tensor")
        self.note_used(launch.tensors)
        self.kept += launch.kernels
        self._escapes.count_foreign()
        self._escapes.source = source_here()

    def before_builtin(self, builtin: Any, frame: FrameType) -> None:
        name = builtin.__name__
        if name in _WAITS or (
            name in _STREAM_WAITS and isinstance(builtin.__self__, torch.Stream | torch.Event | torch.cuda.Event)
        ):
            self.refuse("host_read", f"it waits for the device with {name.rpartition('_')[2]}()")
        if builtin is gc.collect and not self.hints.collects:
            self.hints.collects = True
            raise Retry(self.hints)
        super().before_builtin(builtin, frame)
        if is_extension_function(builtin):
            self.expect_foreign_code()
            if not self._rejects_default_stream:
                self._escapes.expect_launch(None, f"it calls the extension function {name}()")

    def welcome(self, reached: set[Any]) -> None:
        if self._stream_offset is not None:
            self._exits.enter_context(
                accumulators.on_current_stream(reached, self._stream_offset, self._callers_stream)
            )

    def before_method(self, tensor: torch.Tensor, name: str) -> None:
        super().before_method(tensor, name)
        if name == "data_ptr" and not called_by_trusted_code():
            if tensor.device != self.target:
                self.refuse("cpu_tensor", f"it takes the address of a tensor on {tensor.device}")
            self.expect_foreign_code()
            self._back_up(tensor)
            self._escapes.expect_launch(tensor, "it hands a tensor's address to other code")

    def before_compiled(self, written: Sequence[Any]) -> None:
        super().before_compiled(written)
        self.kept.append(compiled.running_code())
        self._escapes.count_foreign()
        self._escapes.in_compiled_code, self._escapes.source = True, source_here()

    def after_compiled(self) -> None:
        super().after_compiled()
        if streams.capture_status(self._stream) == "active":
            self._escapes.count_foreign()
        self._escapes.in_compiled_code = False

    def before_host_read(self, tensor: torch.Tensor, how: str) -> None:
        if tensor.is_cuda:
            super().before_host_read(tensor, how)
        if private.storage_id(tensor) not in self.fresh:
            self.refuse("cpu_tensor", f"it reads a CPU tensor with {how}, whose values a replay would freeze")

    def admit(self, step: Step) -> bool:
        op, wanted = step.op, step.kwargs.get("device")
        on_device = [tensor for tensor in step.tensors if tensor.is_cuda]
        on_host = [tensor for tensor in step.tensors if not tensor.is_cuda]
        if op.name == "_pin_memory" or step.kwargs.get("pin_memory"):
            self.refuse("cpu_tensor", "it pins host memory")
        if op.name != "lift_fresh" and any(
            each.numel() and private.storage_id(each) not in self.fresh for each in on_host
        ):
            self.refuse("cpu_tensor", f"{op.name} uses a CPU tensor, whose values a replay would freeze")
        if not on_device and (wanted is None or wanted.type != "cuda"):
            # Host tensors made from constants are constants.
            if op.draws(step.args, step.kwargs):
                self.refuse("host_random", f"it draws random numbers on the CPU with {op.name}")
            return False

        self._check_devices(step, on_device)
        self.refuse_host_dependence(step)
        if op.draws(step.args, step.kwargs):
            self._prepare_generators()
        if not op.is_view and not private.is_capturing():
            self.refuse("other_stream", f"{op.name} runs on a stream that does not wait for the current one")
        if self._body_stream not in (None, private.current_raw_stream(self._queue.device)) and not op.is_view:
            self.refuse("other_stream", f"{op.name} runs on another stream than the conditional node that it is in")
        return not op.is_view

    def run_now(self, step: Step) -> Any:
        with self._for_real():
            return step.run()

    def record(self, step: Step) -> Any:
        op, on_device = step.op, [tensor for tensor in step.tensors if tensor.is_cuda]
        self._escapes.count_foreign()
        self._convolves |= "conv" in op.name or "rnn" in op.name
        if op.is_foreign:
            self.expect_foreign_code()
            for tensor in step.written:
                self._back_up(tensor)
        if len(on_device) < len(step.tensors):
            step = self._with_constants(step)
        self._trace.before(step)
        result = self.run(step)
        added = self._escapes.count_own()
        self._trace.add(step, result, added)
        if added:
            self._escapes.labels.append(Label(added, op.name, source_here()))
            self._escapes.custom_op_ranges += [added] * op.is_foreign
            self._escapes.check(on_device)
        elif op.is_foreign and any(each.numel() for each in on_device) and (step.written or torch.is_tensor(result)):
            self.refuse("other_stream", f"no kernel of the custom op {op.name} reached the capturing stream")
        return result

    def _check_devices(self, step: Step, on_device: list[torch.Tensor]) -> None:
        op, wanted = step.op, step.kwargs.get("device")
        if (wanted is not None and wanted.type != "cuda") or not all(each.is_cuda for each in step.written):
            if op.name in ("_to_copy", "copy_"):
                self.before_host_read(on_device[0], "a copy to the CPU")
            self.refuse("cpu_tensor", f"{op.name} makes a CPU tensor from a GPU one")
        others = {each.device for each in on_device} - {self.target}
        if (
            wanted is not None
            and (torch.cuda.current_device() if wanted.index is None else wanted.index) != self.target.index
        ):
            others.add(wanted)
        if others:
            self.refuse("several_devices", f"it works on both {self.target} and {others.pop()}")

    def _prepare_generators(self) -> None:
        hints = self.hints
        new = [
            each for each in self.generators if not any(private.same_generator(each, old) for old in hints.generators)
        ]
        if new or not hints.draws:
            hints.draws = True
            hints.generators += new
            raise Retry(hints)

    def _with_constants(self, step: Step) -> Step:
        """Copying from the host is no graph's business, so such values go to the device once, now."""
        if step.op.is_masked_fill(step.args, step.kwargs):
            keep = step.args[2]
        elif step.op.name in _UPLOADERS or step.op.name == "_to_copy":
            keep = None
        else:
            return step

        def uploaded(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [uploaded(each) for each in value]
            return self._upload(value) if torch.is_tensor(value) and not value.is_cuda and value is not keep else value

        return self.step(step.overload, tuple(map(uploaded, step.args)), step.kwargs)

    def explain(self, error: Exception) -> tuple[str, str] | None:
        return explanation(error) or super().explain(error)
