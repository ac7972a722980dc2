"""Random ops inside an activation checkpoint.

A checkpoint rewinds the generator to draw the same numbers again, which a graph cannot do for its backward pass. So the
first run keeps what each random op drew, and the recomputation is given that.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from graphreplay.frameworks.torch import private, private_autograd
from graphreplay.frameworks.torch.ops import Step, op_of, step_of
from graphreplay.frameworks.torch.target import CaptureParts
from graphreplay.frameworks.torch.tracer import default_generator, is_among
from graphreplay.frameworks.torch.training.autograd_graph import AroundBackward
from graphreplay.reasons import reason_here

Dispatch = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_aten = torch.ops.aten
# Their fifth argument is `compute_log_sumexp`.
_OPTIONAL_STATISTICS = (
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
)
_FIX = "Set the dropout inside the checkpoint to 0, or do not checkpoint that part."


class _Draw(NamedTuple):
    call: tuple[Any, ...]  # from `_call_of`
    values: list[Any]  # of the tensors that it wrote, and then of its other results
    places: list[int | None]  # for each result, which of the written tensors it is
    is_mask: bool = False  # dropout keeps only its mask, which is smaller than its result


@dataclass
class _Draws:
    kept: list[_Draw] = field(default_factory=list)
    recomputation: object = None  # the latest
    used: int = 0  # by that


class KeptDraws:
    """Serves one capture, and then the backward passes through its autograd graph."""

    def __init__(self, parts: CaptureParts) -> None:
        self._device, self._found, self._refuse = parts.device, parts.found, parts.refuse
        self._draws: weakref.WeakKeyDictionary[Any, _Draws] = weakref.WeakKeyDictionary()  # by checkpoint
        self._obstacle: str | None = None
        self._is_finished = False

    def before_builtin(self, name: str, frame: FrameType) -> None:
        if name == "get_state" and private_autograd.is_starting_unseen_checkpoint(frame):
            self._obstacle = "is not made by torch.utils.checkpoint.checkpoint"

    def dispatch(self, run: Dispatch, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`run` takes the ops that stand for this one."""
        kind = self._device.type
        if not (isinstance(overload, private.OpOverload) and op_of(overload, kind).draws(args, kwargs)):
            return run(overload, args, kwargs)
        step = step_of(overload, args, kwargs, kind)
        generator = step.op.argument("generator", args, kwargs)
        if step.op.is_composite or not (generator is None or is_among(generator, [default_generator(self._device)])):
            return run(overload, args, kwargs)
        if checkpoints := list(private_autograd.running_checkpoints()):
            args = _with_statistics(overload, args)
            step = step_of(overload, args, kwargs, kind)
        draw = next((self._next(each, step) for each in checkpoints if each.recomputation is not None), None)
        result = run(overload, args, kwargs) if draw is None else _repeat(run, step, draw)
        for each in checkpoints:
            if each.devices is not None and (kind == "cpu" or self._device.index in each.devices):
                if each.is_selective or step.op.name == private.CUDNN_RNN:
                    self._obstacle = "is selective" if each.is_selective else "has cuDNN's recurrent dropout"
                draw = draw or _keep(run, step, result)
                self._draws.setdefault(each.record, _Draws()).kept.append(draw)
        return result

    def _next(self, run: private_autograd.CheckpointRun, step: Step) -> _Draw | None:
        if (draws := self._draws.get(run.record)) is None or self._obstacle:
            return None
        # A checkpoint can be recomputed several times, and can stop early.
        if draws.recomputation != run.recomputation:
            draws.recomputation, draws.used = run.recomputation, 0
        draws.used += 1
        if draws.used <= len(draws.kept) and draws.kept[draws.used - 1].call == _call_of(step):
            return draws.kept[draws.used - 1]
        if self._is_finished:
            raise RuntimeError(f"A checkpoint's recomputation calls {step.op.name} as its first run did not.")
        self._obstacle = "draws in another way when it is recomputed"
        return None

    def finish(self, outer: AroundBackward, has_flow: bool) -> AroundBackward:
        """After a call that has checkpoints. Returns the context for a backward pass through its autograd graph."""
        self._is_finished = True
        obstacle = self._obstacle and f"it draws random numbers, and has a checkpoint that {self._obstacle}"
        # Other kernels may draw where no op shows it, and a call that resumes after a break skips its first draws.
        if has_flow or self._found.uses_foreign_code:
            other = "control flow" if has_flow else "kernels that are not PyTorch's"
            obstacle = f"it has random ops, a checkpoint that rewinds the generator, and {other}"
        if self._found.draws and not _can_follow_checkpoints():
            obstacle = "it has random ops and a checkpoint, which this PyTorch runs in an unknown way"
        if obstacle and self._found.draws:
            self._refuse.add(reason_here("generator_state", obstacle, _FIX))

        @contextlib.contextmanager
        def backward_pass() -> Iterator[None]:
            with outer(), private.DispatchMode(functools.partial(self.dispatch, _run)):
                yield

        return backward_pass if self._draws else outer


@functools.cache
def _can_follow_checkpoints() -> bool:
    """A checkpoint that went unseen would give wrong gradients, so both kinds are tried once."""
    from torch.utils.checkpoint import checkpoint  # slow to import, and by now the call has done so

    runs: list[private_autograd.CheckpointRun | None] = []

    def note(x: torch.Tensor) -> torch.Tensor:
        runs.append(next(private_autograd.running_checkpoints(), None))
        return x.sin()

    with torch.inference_mode(False), torch.enable_grad():
        for is_reentrant in (False, True):
            x = torch.ones((), device="cpu", requires_grad=True)
            checkpoint(note, x, use_reentrant=is_reentrant).backward()
    return all(
        first and second and first.record is second.record and second.recomputation is not None
        for first, second in (runs[:2], runs[2:])
    )


def _run(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return overload(*args, **kwargs)


def _with_statistics(overload: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A reentrant checkpoint first runs without gradients, where attention leaves out what its backward pass reads."""
    return (*args[:4], True, *args[5:]) if overload in _OPTIONAL_STATISTICS else args


def _call_of(step: Step) -> tuple[Any, ...]:
    """What two calls must share for the result of one to stand for the other's."""

    def describe(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(describe, value))
        if isinstance(value, torch.Tensor):
            return value.shape, value.dtype
        return None if isinstance(value, torch.Generator) else value

    return step.overload, describe(step.args), describe(list(step.kwargs.items()))


def _copies(run: Dispatch, step: Step, values: Any) -> list[Any]:
    """Other ops' results may be written to afterwards. Attention's own backward pass forbids that."""
    copy = _aten.detach.default if "attention" in step.op.name else _aten.clone.default
    return [run(copy, (each,), {}) if torch.is_tensor(each) else each for each in values]


def _keep(run: Dispatch, step: Step, result: Any) -> _Draw:
    is_dropout = step.overload is _aten.native_dropout.default and step.args[1] < 1 and step.args[2] is not False
    if is_dropout and step.args[0].is_contiguous():
        return _Draw(_call_of(step), [run(_aten.detach.default, (result[1],), {})], [], is_mask=True)
    results = result if isinstance(result, tuple) else [result]
    places = [next((i for i, each in enumerate(step.written) if each is x), None) for x in results]
    made = [each for each, place in zip(results, places, strict=True) if place is None]
    return _Draw(_call_of(step), _copies(run, step, [*step.written, *made]), places)


def _repeat(run: Dispatch, step: Step, draw: _Draw) -> Any:
    if draw.is_mask:
        (mask,), (x, rate, _) = draw.values, step.args
        # Dropout's kernel rounds the share that it keeps before it divides by that.
        share = 1 - rate if x.dtype is torch.float64 else float(np.float32(1 - rate))
        scaled = run(_aten.native_dropout_backward.default, (x, mask, 1 / share), {})
        return scaled, run(_aten.detach.default, (mask,), {})
    for tensor, values in zip(step.written, draw.values, strict=False):
        run(_aten.copy_.default, (tensor, values), {})
    made = iter(_copies(run, step, draw.values[len(step.written) :]))
    results = tuple(next(made) if place is None else step.written[place] for place in draw.places)
    return results if len(results) > 1 else results[0]
