"""Reads of tensors by `item()`, `tolist()`, `cpu()` and `numpy()`, whose results a capture follows.

The graph copies such a tensor aside, and the host reads that copy at the next graph break or after the graph.
"""

import functools
import operator
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_autograd
from graphreplay.frameworks.torch.flow.break_recorder import BreakRecorder
from graphreplay.frameworks.torch.flow.conditional_recorder import ConditionalRecorder
from graphreplay.frameworks.torch.host.cpu import CpuTensors
from graphreplay.frameworks.torch.host.transfers import TO_ARRAY, Transfers
from graphreplay.frameworks.torch.ops import Step
from graphreplay.frameworks.torch.target import CaptureParts
from graphreplay.frameworks.torch.tensors import is_dense
from graphreplay.ir.program import Buffer
from graphreplay.ir.source import CallSite, site_here
from graphreplay.runtime.hints import Retry
from graphreplay.runtime.host.recorder import HostValue, Origin, origin_here
from graphreplay.runtime.host.stand_ins import stand_in_for

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Reads:
    def __init__(
        self,
        parts: CaptureParts,
        cpu: CpuTensors,
        transfers: Transfers,
        breaks: BreakRecorder,
        conditionals: ConditionalRecorder,
    ) -> None:
        self._parts, self._cpu, self._breaks, self._conditionals = parts, cpu, breaks, conditionals
        self._host, self._recorder, self._transfers = parts.request.host, parts.recorder, transfers
        # While `number_in` runs: whether its op's result gets a stand-in, and then the position of that.
        self.wants_number = False
        self.position: int | None = None
        # In rehearsal: the buffers that an array would share with a tensor, and those that were read with no op.
        self.shared: set[Buffer | None] = set()
        self._listed: dict[Buffer | None, torch.Tensor] = {}

    def check_writes(self, step: Step) -> None:
        written = set(map(self._recorder.find, step.written)) if self.shared or self._listed else set()
        if not written.isdisjoint(self.shared):
            self._parts.refuse("host_array", f"{step.op.name} writes to a tensor that shares a NumPy array's memory")
        if not written.isdisjoint(self._listed):
            self._breaks.note_unlike_plain("changed a tensor that it read with tolist()")

    # Ops

    def download(self, step: Step) -> torch.Tensor:
        tensor, options = step.args[0], step.kwargs
        example = self._guess(tensor, options.get("dtype"), options.get("memory_format"))
        is_usual = example.dtype is tensor.dtype and not (options.get("non_blocking") or options.get("memory_format"))
        # It must block, since the plain call may have waited for it with a read that came later.
        read: Any = None if is_usual else functools.partial(step.overload, **options | {"non_blocking": False})
        read = read and self._cpu.in_mode(read, example.is_inference())
        position = self._copy_aside(tensor, read, example, origin_here("host_read", "a copy to the CPU"), step)
        with private.untraced():
            self._cpu.adopt(result := example.detach(), position)
        return result

    def number(self, step: Step) -> Any:
        tensor, site = step.args[0], site_here()
        seen, kind = self._breaks.value_in_warmup(site), float if tensor.is_floating_point() else int
        example = seen[0] if seen and type(seen[0]) is kind else kind(1)
        origin = origin_here("host_read", "item()") if kind is float else functools.partial(self._read_plainly, site)
        self.position = self._copy_aside(tensor, None, example, origin, step)
        return example

    def _guess(self, tensor: torch.Tensor, dtype: Any = None, memory_format: Any = None) -> torch.Tensor:
        """Its copy on the host, with the values that the warm-up found there."""
        seen, memory_format = self._breaks.value_in_warmup(site_here()), memory_format or torch.preserve_format
        with private.untraced():
            guess = torch.ones_like(tensor, device="cpu", dtype=dtype, memory_format=memory_format)
            return guess.copy_(seen[0]) if seen and torch.is_tensor(seen[0]) and seen[0].shape == guess.shape else guess

    def _copy_aside(self, tensor: torch.Tensor, read: Any, example: Any, origin: Origin, step: Step | None) -> int:
        """With no `read`, it is read as `cpu()` or `item()` would."""
        if self._conditionals.open_bodies:
            self._parts.checks.host_read(tensor, "a read in a body of cond, switch or while_loop")
        with self._recorder.substituting(), torch.no_grad():
            copy = tensor.detach().clone()
        if step is not None:
            self._recorder.add_read(step, copy)
        if read is None:
            return self._transfers.download(copy, example, origin)
        return self._host.read(read, copy, example, origin)

    def _read_plainly(self, site: CallSite, how: str) -> None:
        """Whole numbers often repeat, so a graph can break there and expect the same one."""
        self._parts.hints.plain_reads.add(site)
        raise Retry

    # Methods

    def number_in(self, value: Any) -> Any:
        if not (self._is_followed(value) and value.numel() == 1):
            return value
        is_plain = site_here() in self._parts.hints.plain_reads
        self.wants_number = not (is_plain or value.dtype is torch.bool or value.is_complex())
        try:
            # The profile hook does not announce what a partial calls, so this is not intercepted.
            number = functools.partial(torch.Tensor.item, value)()
        finally:
            position, self.position, self.wants_number = self.position, None, False
        return number if position is None else stand_in_for(self._host, position)

    def _is_followed(self, value: Any) -> bool:
        if not (self._host.is_on and type(value) in PLAIN_TYPES and is_dense(value)) or private_autograd.is_batched(
            value
        ):
            return False
        return self._cpu.is_on_device(value) or self._cpu.can_change(value)

    def before_builtin(self, builtin: Any) -> None:
        tensor, name = builtin.__self__, builtin.__name__
        if name not in ("item", "tolist", "numpy") or not issubclass(type(tensor), torch.Tensor):
            return
        if self._is_followed(tensor):
            self._parts.interceptor.intercept(builtin, self._convert)
        elif name != "item":
            self._parts.checks.host_read(tensor, f"{name}()")

    def _convert(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, name, host = args[0], function.__name__, self._host
        if name == "item":
            return self.number_in(tensor) if tensor.numel() == 1 else function(tensor)
        raises = not kwargs.get("force") and (tensor.is_cuda or (tensor.requires_grad and torch.is_grad_enabled()))
        is_rehearsal = self._parts.device.type == "cpu"
        convert = TO_ARRAY if name == "numpy" else operator.methodcaller(name)
        if name == "numpy" and (raises or (is_rehearsal and not self._recorder.is_fresh(tensor))):
            self._parts.checks.host_read(tensor, "numpy()")
        if is_rehearsal:
            with private.untraced():
                example = convert(self._guess(tensor))
            position = self._copy_aside(
                tensor, lambda copy: convert(copy.clone()), example, origin_here("host_read", f"{name}()"), None
            )
            self._listed[self._recorder.find(tensor)] = tensor
            self.shared.update([self._recorder.find(tensor)] * (name == "numpy"))
            return stand_in_for(host, position)
        on_host = HostValue(host, self._cpu.sent(tensor.cpu()))
        with private.untraced():
            return stand_in_for(host, host.record(convert, [on_host], can_fail=False))
