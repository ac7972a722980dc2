"""Collectives and DistributedDataParallel inside a capture.

Collectives are never captured: a replay calls them between the pieces of its graph. A capture therefore sends nothing,
and every rank issues the same collectives in the same way, whether it warms up, captures, replays or has fallen back.
"""

import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_autograd, private_training
from graphreplay.frameworks.torch.ops import Step, step_of
from graphreplay.reasons import refuse
from graphreplay.runtime.hints import NeedsWarmup


def communicate(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    result = overload(*args, **kwargs)
    private_training.wait_for_work(result[-1] if isinstance(result, tuple) else result)


def completed_result(step: Step) -> Any:
    """What the op would return once it had finished."""
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(step.written)
    work = private_training.work_from(done)
    return (step.args[0], work) if len(private.schema_of(step.overload).returns) == 2 else work


def prepare_reducer(module: Any, accumulates: bool | None) -> None:
    """Before a captured DistributedDataParallel touches its reducer. With no warm-up, `accumulates` is unknown."""
    if accumulates is False:
        raise refuse(
            "collective",
            "DistributedDataParallel must see the backward pass that follows its forward pass",
            "Graph the whole step, or the module inside: DistributedDataParallel(graphed(module)).",
        )
    if (option := private_training.unsteady_parallel_option(module)) is not None:
        raise refuse(
            "collective",
            f"DistributedDataParallel with {option} decides on the host what to send",
            "Drop that option, or graph the module inside: DistributedDataParallel(graphed(module)).",
        )
    if accumulates is None or not private_training.has_final_buckets(module):
        raise NeedsWarmup
    private_training.stop_timing(module)


def finish_reducers(modules: Iterable[Any]) -> None:
    for module in filter(private_training.is_reducing, modules):
        _finish_reducer(module)


def _finish_reducer(module: Any) -> None:
    """A capture that stopped in the backward pass left the reducer waiting. This finishes it, with no effect."""
    gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
    trigger = torch.zeros((), device="cpu", requires_grad=True)
    trigger.register_hook(lambda _: private_training.report_all_gradients(module))
    with private.DispatchMode(_without_effect):
        torch.autograd.grad(trigger, trigger, trigger.detach())
    for parameter, gradient in gradients:
        parameter.grad = gradient


def _without_effect(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    step = step_of(overload, args, kwargs, "cpu")
    if step.op.is_collective:
        return completed_result(step)
    return step.written[0] if step.written else overload(*args, **kwargs)


def is_reducer_at_work() -> bool:
    """For use during an op: whether no Python stands between it and the autograd engine."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("graphreplay.", "torch._dynamo")):
        frame = frame.f_back
    return frame is not None and private_autograd.backward_request(frame) is not None
