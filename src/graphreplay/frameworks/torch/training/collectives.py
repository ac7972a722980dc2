"""Collectives are never captured. A replay calls them between the pieces of its graph.

A capture therefore sends nothing, and every rank issues the same collectives in the same way, whether it warms up,
captures, replays or has fallen back.
"""

from collections.abc import Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ops import Step


def communicate(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    result = overload(*args, **kwargs)
    private.wait_for_work(result[-1] if isinstance(result, tuple) else result)


def completed_result(step: Step) -> Any:
    """What the op would return once it had finished."""
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(step.written)
    work = private.work_from(done)
    return (step.args[0], work) if len(private.schema_of(step.overload).returns) == 2 else work
