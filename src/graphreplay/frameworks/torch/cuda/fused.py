"""Compiling, proving and launching the kernels of fused groups."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from graphreplay.driver import devices, kernels, nvrtc, streams
from graphreplay.driver.api import FIRST_WITH_EDGE_DATA, driver_version
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.fusion import layout_trial
from graphreplay.frameworks.torch.fusion.lowering import lower
from graphreplay.frameworks.torch.fusion.trial import GroupTrial, probes_of
from graphreplay.ir.program import Buffer, Fused, Op, buffers_of
from graphreplay.passes.fusion import prelude
from graphreplay.passes.fusion.grouping import is_approximate, template_of
from graphreplay.tuning import TUNING

_FIRST_WITH_EARLY_START = 90
_PRELUDE = prelude.DEVICE + prelude.COMMON
# A smaller group saves more on its launches than its kernels could lose.
_FEWEST_TIMED_BLOCKS = 8192
_SMALL_TRIAL_BYTES = 1 << 30
_NO_MEMORY = "there was no memory for a trial"
_proved: set[Hashable] = set()  # devices, with the keys of ops that have passed alone


def _architecture(device: int) -> int:
    """Whose instructions the kernels use."""
    return min(devices.architecture(device), TUNING.newest_architecture)


def _source(device: int, code: str) -> str:
    return f"#define ARCHITECTURE {_architecture(device)}{_PRELUDE}{code}"


@functools.cache
def _function(device: int, source: str) -> Any:
    return kernels.load_kernel(device, nvrtc.compile_to_cubin(source, devices.architecture(device)), b"fused")


def compile_ahead(groups: Iterable[Fused], device: torch.device) -> None:
    sources = {_source(device.index, kernel.code) for each in groups for kernel in each.kernels}
    nvrtc.compile_ahead(sources, devices.architecture(device.index))


def launch(group: Fused, device: int, storage_of: Callable[[Buffer], Any], may_start_early: bool = False) -> None:
    """On PyTorch's current stream."""
    can_start_early = _architecture(device) >= _FIRST_WITH_EARLY_START and driver_version() >= FIRST_WITH_EDGE_DATA
    stream, early = private.current_raw_stream(device), may_start_early and can_start_early
    for code, blocks, arguments in group.kernels:
        values = [number + (storage_of(buffer).data_ptr() if buffer else 0) for buffer, number in arguments]
        kernels.launch(_function(device, _source(device, code)), blocks, prelude.THREADS, values, stream, early)


def is_choice_fixed() -> bool:
    """Whether timing must not decide how results are rounded."""
    return torch.are_deterministic_algorithms_enabled() or not TUNING.chooses_by_timing


def faults_of(templates: Sequence[Fused], device: torch.device) -> dict[Fused, str]:
    """Why some of them must not be used. The others are ready to launch."""
    probes = {template: probes_of(template) for template in templates}
    unproved = {key: op for own in probes.values() for key, op in own.items() if (device, key) not in _proved}
    alone = {key: group for key, op in unproved.items() if (group := template_of([op], lower))}
    faults = _faults([*alone.values(), *templates], device)
    _proved.update((device, key) for key, group in alone.items() if group not in faults)
    found = {each: [each, *(alone[key] for key in own if key in alone)] for each, own in probes.items()}
    return {template: faults[each] for template, groups in found.items() for each in groups if each in faults}


def keeps_bits(op: Op, device: torch.device) -> bool:
    """Whether it computes the same in the channels-last layout."""
    with contextlib.suppress(RuntimeError), trying_on(device):
        return layout_trial.keeps_bits(op, device)
    return False


@contextlib.contextmanager
def trying_on(device: torch.device) -> Iterator[None]:
    with devices.on_device(device.index), streams.relaxed(), private.unobserved(), torch.inference_mode(False):
        yield


def _faults(groups: Sequence[Fused], device: torch.device) -> dict[Fused, str]:
    faults = {}
    compile_ahead(groups, device)
    with trying_on(device):
        for group in groups:
            try:
                fault = _trial_fault(group, device)
            except torch.OutOfMemoryError:
                fault = _NO_MEMORY
            except RuntimeError as error:
                fault = str(error).partition("\n")[0]
            if fault is not None:
                faults[group] = fault
    return faults


def has_room_for(template: Fused, device: torch.device) -> bool:
    size = sum(each.nbytes for each in buffers_of(template.ops))
    return size <= _SMALL_TRIAL_BYTES or 2 * size <= torch.cuda.mem_get_info(device)[0]


def _trial_fault(template: Fused, device: torch.device) -> str | None:
    if not has_room_for(template, device):
        return _NO_MEMORY
    trial = GroupTrial(template, device)
    if fault := trial.fault(lambda storages: launch(template, device.index, storages.__getitem__)):
        return fault
    # Run again on the same operands, an op in place could take an index out of range.
    if sum(each.blocks for each in template.kernels) < _FEWEST_TIMED_BLOCKS or any(x.can_trap for x in template.ops):
        return None
    if is_approximate(template.ops) and is_choice_fixed():
        return None
    operands = trial.operands(1)
    fused = least_seconds(
        functools.partial(launch, template, device.index, (operands | trial.results()).__getitem__), device
    )
    plain = least_seconds(functools.partial(trial.run_ops, operands), device)
    return "it was slower" if fused > TUNING.fusion_margin * plain else None


def least_seconds(run: Callable[[], object], device: torch.device, rounds: int = 3) -> float:
    """Until its work on PyTorch's current stream has ended."""
    stream, best = private.current_raw_stream(device.index), math.inf
    for _ in range(rounds):
        streams.synchronize(stream)
        start = time.perf_counter()
        run()
        streams.synchronize(stream)
        best = min(best, time.perf_counter() - start)
    return best
