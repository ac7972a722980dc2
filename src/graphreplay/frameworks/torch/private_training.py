"""The private calls into PyTorch's optimizers and its distributed training."""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

_C: Any = torch._C


def has_step_hook(optimizer: Any, hook: Any) -> bool:
    return hook in optimizer._optimizer_step_pre_hooks.values()


def declare_capturable(optimizer: Any, list_group: Callable[..., Any], unscales: bool) -> None:
    """Warm-up steps are meant to run outside a capture, and GradScaler leaves the skipping to a step that unscales."""
    optimizer._warned_capturable_if_run_uncaptured = True
    if unscales:
        optimizer._step_supports_amp_scaling = True
    optimizer._need_device_dtype_check_for_fused = False  # 2.11 has no fused Adagrad for CUDA, and we launch none
    optimizer._init_group = list_group


def list_group(optimizer: Any, group: dict[str, Any], lists: Iterable[list[Any]]) -> Any:
    """Create missing state, and fill the lists: parameters that have gradients, those gradients, and then state."""
    return type(optimizer)._init_group(optimizer, group, *lists)


def orthogonalize_as_muon(matrix: torch.Tensor, group: dict[str, Any]) -> tuple[torch.Tensor, float]:
    """Also the factor on the learning rate for a matrix of that shape."""
    muon = sys.modules["torch.optim._muon"]
    result = muon._zeropower_via_newtonschulz(matrix, group["ns_coefficients"], group["ns_steps"], group["eps"])
    return result, muon._adjust_lr(1.0, group["adjust_lr_fn"], matrix.shape)


def allow_capturable_on_cpu(module: Any) -> None:
    """For rehearsal. This only lifts an assertion, about code that works on any device."""
    devices = module._get_capturable_supported_devices
    if "cpu" not in devices():
        module._get_capturable_supported_devices = lambda *args, **kwargs: [*devices(*args, **kwargs), "cpu"]


def work_from(future: Any) -> Any:
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def wait_for_work(boxed: Any) -> None:
    work = None if boxed is None else _C._distributed_c10d.Work.unbox(boxed)
    if work is not None:
        work.wait()


def counts_steps_on_host(frame: FrameType | None) -> bool:
    """Whether this frame is below the update of a stock optimizer that has counts of steps, and is not capturable."""
    while frame is not None and not frame.f_code.co_name.startswith(("_single_tensor_", "_multi_tensor_")):
        frame = frame.f_back
    return frame is not None and "state_steps" in frame.f_locals and not frame.f_locals.get("capturable")


def parallel_module_of(frame: FrameType) -> Any:
    """The DistributedDataParallel that is about to use its reducer in this frame, or None."""
    is_starting = frame.f_code.co_qualname == "DistributedDataParallel._pre_forward"
    return frame.f_locals["self"] if is_starting and torch.is_grad_enabled() else None


def unsteady_parallel_option(module: Any) -> str | None:
    options = {
        "static_graph": module.static_graph,
        "find_unused_parameters": module.find_unused_parameters,
        "join()": module._join_config.enable,
        "mixed_precision": module.mixed_precision is not None,
    }
    return next((name for name, chosen in options.items() if chosen), None)


def has_final_buckets(module: Any) -> bool:
    return bool(module._has_rebuilt_buckets)


def stop_timing(module: Any) -> None:
    """A reducer times its first ten steps, and a sample of the rest, with events that a capture would spoil."""
    module._set_ddp_runtime_logging_sample_rate(2**31 - 1)
    for _ in range(11):
        module.reducer.prepare_for_forward()


def is_reducing(module: Any) -> bool:
    try:
        module.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def report_all_gradients(module: Any) -> None:
    """For use inside a backward pass. `_reset_state` would have this rank alone send its buckets' layout."""
    module.reducer.prepare_for_backward([])
    for index in range(len(module.reducer.get_backward_stats())):
        module.reducer._autograd_hook(index)
