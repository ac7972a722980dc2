"""Capturing PyTorch's ops for the manual graphs, which do not trace them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from graphreplay.driver import nodes, streams
from graphreplay.errors import CaptureError, GraphError, UnsupportedError
from graphreplay.frameworks.torch import fft_plans, private
from graphreplay.frameworks.torch.cuda import self_test
from graphreplay.frameworks.torch.cuda.pools import PrivatePool, prepare_libraries
from graphreplay.frameworks.torch.cuda.stream_capture import GeneratorsTaken, PooledCapture, SeededCapture
from graphreplay.frameworks.torch.ops import op_of
from graphreplay.graph.framework import StreamCapture
from graphreplay.reasons import FIXES

_PLANS_ARE_GONE = (
    "PyTorch may have freed a cuFFT plan that this graph launches, since its plan cache was cleared, shrunk or filled. "
    "Call the graph's reset(), warm up, and capture it again."
)


def refusing_random_ops(why: str) -> private.DispatchMode:
    def handle(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(overload, private.OpOverload) and op_of(overload, "cuda").draws(args, kwargs):
            raise CaptureError(f"{overload} draws random numbers, which {why}.")
        return overload(*args, **kwargs)

    return private.DispatchMode(handle)


class ManualCapture:
    """PyTorch's own capture, unless another capture holds its generators."""

    def __init__(self, device: int, part: PrivatePool, inside_capture: bool) -> None:
        self._device, self._part, self._inside_capture = device, part, inside_capture
        self._faults = self_test.faults(device)
        if self._faults.capture:
            raise UnsupportedError(f"{self._faults.capture}. {FIXES['version']}")
        self._chosen: StreamCapture = SeededCapture(device, part)
        self._modes = contextlib.ExitStack()
        self._graph = 0
        self._has_fft_plans: Callable[[], bool] = lambda: True

    def begin(self, stream: int, mode: str) -> None:
        # A cached cast would be read at an address that autocast frees, or be cached without its values.
        torch.clear_autocast_cache()
        if not private.IS_TESTED_ON_GPU:
            # Some releases free the workspaces of one graph together with another.
            with streams.relaxed():
                prepare_libraries(self._device, stream)
        no_draws = self._faults.random and f"cannot be captured here: {self._faults.random}"
        try:
            if self._inside_capture and private.DRIVER_CAN_CAPTURE:
                raise GeneratorsTaken
            self._chosen.begin(stream, mode)
        except GeneratorsTaken:
            self._chosen = PooledCapture(self._part)
            self._chosen.begin(stream, mode)
            # They would read the other capture's seed and repeat their numbers.
            no_draws = "only the first of two open captures can do"
        if no_draws:
            self._modes.enter_context(refusing_random_ops(no_draws))

    def _stop(self) -> None:
        self._modes.close()
        torch.clear_autocast_cache()

    def end(self) -> int:
        self._stop()
        self._graph = self._chosen.end()
        return self._graph

    def detach(self) -> int:
        self._stop()
        return self._chosen.detach()

    def launch_detached(self, launch: Callable[[int], None], stream: int) -> None:
        self._chosen.launch_detached(launch, stream)

    def instantiate(self) -> Callable[[int], None]:
        launch = self._chosen.instantiate()
        names = map(nodes.name_of, nodes.nodes_of(self._graph)) if private.fft_plan_count(self._device) else ()
        # Nothing can be told of a cache that was full from the start.
        if not any("fft" in name.lower() for name in names) or not (are_kept := fft_plans.are_kept(self._device))():
            return launch
        self._has_fft_plans = are_kept

        def checked_launch(stream: int) -> None:
            self.require_kernels()
            launch(stream)

        return checked_launch

    def require_kernels(self) -> None:
        if not self._has_fft_plans():
            raise GraphError(_PLANS_ARE_GONE)

    def close(self) -> None:
        self._chosen.close()
