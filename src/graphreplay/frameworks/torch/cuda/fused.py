"""Compiling, proving and launching the kernels of fused groups."""

import concurrent.futures
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.driver import devices, kernels, nvrtc, streams
from graphreplay.driver.api import FIRST_WITH_EDGE_DATA, driver_version
from graphreplay.errors import GraphError
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.fusion.trial import GroupTrial
from graphreplay.ir.program import Buffer, Fused
from graphreplay.passes.fusion import prelude
from graphreplay.tuning import TUNING

_FIRST_WITH_EARLY_START = 90
_MOST_COMPILERS = 12
# A smaller group saves more on its launches than its kernels could lose.
_FEWEST_TIMED_BLOCKS = 8192


@functools.cache
def _function(device: int, code: str) -> Any:
    return kernels.load_kernel(device, _cubin(device, code), b"fused")


def _cubin(device: int, code: str) -> bytes:
    return nvrtc.compile_to_cubin(prelude.DEVICE + prelude.COMMON + code, devices.architecture(device))


def launch(group: Fused, device: int, storage_of: Callable[[Buffer], Any], may_start_early: bool = False) -> None:
    """On PyTorch's current stream."""
    can_start_early = (
        devices.architecture(device) >= _FIRST_WITH_EARLY_START and driver_version() >= FIRST_WITH_EDGE_DATA
    )
    stream, early = private.current_raw_stream(device), may_start_early and can_start_early
    for code, blocks, arguments in group.kernels:
        values = [number + (storage_of(buffer).data_ptr() if buffer else 0) for buffer, number in arguments]
        kernels.launch(_function(device, code), blocks, prelude.THREADS, values, stream, early)


def faults_of(templates: Sequence[Fused], device: torch.device) -> dict[Fused, str]:
    """Why some of them must not be used. The others are ready to launch."""
    faults = {}
    workers = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS))
    with devices.on_device(device.index), streams.relaxed(), private.unobserved(), torch.inference_mode(False), workers:
        codes = dict.fromkeys(kernel.code for each in templates for kernel in each.kernels)
        compiled = {code: workers.submit(_cubin, device.index, code) for code in codes}
        for template in templates:
            try:
                for kernel in template.kernels:
                    compiled[kernel.code].result()
                fault = _trial_fault(template, device)
            except GraphError as error:
                fault = str(error)
            except torch.OutOfMemoryError:
                fault = "there was no memory for a trial"
            if fault is not None:
                faults[template] = fault
    return faults


def _trial_fault(template: Fused, device: torch.device) -> str | None:
    trial = GroupTrial(template, device)
    if not trial.has_same_bits(lambda storages: launch(template, device.index, storages.__getitem__)):
        return "its bits differed in a trial"
    # Run again on the same operands, an op in place could take an index out of range.
    if sum(each.blocks for each in template.kernels) < _FEWEST_TIMED_BLOCKS or any(x.can_trap for x in template.ops):
        return None
    operands = trial.operands(1)
    fused = _seconds(
        functools.partial(launch, template, device.index, (operands | trial.results()).__getitem__), device
    )
    plain = _seconds(functools.partial(trial.run_ops, operands), device)
    return "it was slower" if fused > TUNING.fusion_margin * plain else None


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    stream, best = private.current_raw_stream(device.index), math.inf
    for _ in range(3):
        streams.synchronize(stream)
        start = time.perf_counter()
        run()
        streams.synchronize(stream)
        best = min(best, time.perf_counter() - start)
    return best
