"""PyTorch's settings, with the private calls that read and write each."""

import functools
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


def _pair(name: str) -> tuple[Any, Any]:
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")


def _precision(backend: str, op: str) -> Any:
    return tuple(
        functools.partial(call, backend, op) for call in (_C._get_fp32_precision_getter, _C._set_fp32_precision_setter)
    )


def uses_tf32(op: str) -> bool:
    return bool(_C._get_fp32_precision_getter("cuda", op) == "tf32")


def _reduction(name: str) -> tuple[Any, Any]:
    read, write = _pair(f"cublas_allow_{name}_reduced_precision_reduction")
    return read, lambda value: write(*value)


# name: (read, write)
KERNEL_SETTINGS: dict[str, tuple[Any, Any]] = {
    "deterministic algorithms": _pair("deterministic_algorithms"),
    "float32 matmul precision": _precision("cuda", "matmul"),
    "float32 convolution precision": _precision("cuda", "conv"),
    "float32 RNN precision": _precision("cuda", "rnn"),
    "fp16 reduced-precision reduction": _reduction("fp16"),
    "bf16 reduced-precision reduction": _reduction("bf16"),
    "fp16 accumulation": _pair("cublas_allow_fp16_accumulation"),
    "cuDNN enabled": _pair("cudnn_enabled"),
    "cuDNN benchmark": _pair("cudnn_benchmark"),
    "cuDNN deterministic": _pair("cudnn_deterministic"),
    "flash attention": (_C._get_flash_sdp_enabled, _C._set_sdp_use_flash),
    "memory-efficient attention": (_C._get_mem_efficient_sdp_enabled, _C._set_sdp_use_mem_efficient),
    "math attention": (_C._get_math_sdp_enabled, _C._set_sdp_use_math),
    "cuDNN attention": (_C._get_cudnn_sdp_enabled, _C._set_sdp_use_cudnn),
    "attention priority": _pair("sdp_priority_order"),
    "reduced-precision math attention": _pair("math_sdp_allow_fp16_bf16_reduction"),
}
CPU_KERNEL_SETTINGS = {
    "oneDNN enabled": _pair("mkldnn_enabled"),
    "float32 oneDNN matmul precision": _precision("mkldnn", "matmul"),
}
# Not every release has all of these.
_CUDA_CHOICES = {
    "BLAS library": ("_get_blas_preferred_backend", "_set_blas_preferred_backend"),
    "linear algebra library": ("_get_linalg_preferred_backend", "_set_linalg_preferred_backend"),
    "cuBLAS workspace size": ("_cuda_getCublasWorkspaceSize", "_cuda_setCublasWorkspaceSize"),
    "cuBLASLt workspace size": ("_cuda_getCublasLtWorkspaceSize", "_cuda_setCublasLtWorkspaceSize"),
    "cuBLASLt for grouped products": ("_get_cublaslt_prefer_grouped_gemm", "_set_cublaslt_prefer_grouped_gemm"),
    "depthwise convolution kernel": ("_get_cudnn_depthwise_kernel", "_set_cudnn_depthwise_kernel"),
    "flash attention 3": ("_get_fa3_sdp_enabled", "_set_sdp_use_fa3"),
    "flash attention 4": ("_get_fa4_sdp_enabled", "_set_sdp_use_fa4"),
    "precompiled Python-native kernels": ("_get_native_aot_enabled", "_set_native_aot_enabled"),
}
CUDA_KERNEL_SETTINGS: dict[str, tuple[Any, Any]] = {
    name: (getattr(_C, read), getattr(_C, write)) for name, (read, write) in _CUDA_CHOICES.items() if hasattr(_C, read)
}
if (_native := getattr(sys.modules.get("torch._native.registry"), "_filter_state", None)) is not None:
    CUDA_KERNEL_SETTINGS["disabled Python-native kernels"] = lambda: (*map(frozenset, vars(_native).values()),), None
# No dense matrix product or pointwise op depends on these.
LAYER_SETTINGS = frozenset(
    name
    for name in KERNEL_SETTINGS | CUDA_KERNEL_SETTINGS
    if re.search("cuDNN|convolution|RNN|attention|algebra|grouped", name)
)
# Nor do pointwise ops and generated kernels depend on these.
BLAS_SETTINGS = frozenset({"fp16 accumulation", *(name for name in CUDA_KERNEL_SETTINGS if "BLAS" in name)})
# Comparing two pybind11 enums takes longer than reading all other settings.
QUICKER_READERS: dict[str, Callable[[], Any]] = {
    "BLAS library": lambda: _C._get_blas_preferred_backend().value,
    "linear algebra library": lambda: _C._get_linalg_preferred_backend().value,
}
IN_GLOBAL_STATE = {
    *("grad mode", "autocast", "autocast dtype", "default dtype", "deterministic algorithms"),
    *("float32 matmul precision", "fp16 reduced-precision reduction", "bf16 reduced-precision reduction"),
}


def convolution_settings() -> tuple[Any, ...]:
    """With those of the matrix products, which serve where cuDNN does not."""
    own = (pair for name, pair in CUDA_KERNEL_SETTINGS.items() if "convolution" in name)
    return tuple(read() for read, _ in (*KERNEL_SETTINGS.values(), *own))


class Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    functions: tuple[str, ...]  # the names of the C functions that read or write it


def _setting(read: str, write: str, *others: str) -> Setting | None:
    return Setting(getattr(_C, read), getattr(_C, write), (read, write, *others)) if hasattr(_C, read) else None


def _for_each(read: Any, write: Any, arguments: Sequence[tuple[str, ...]], pattern: str) -> Setting:
    def write_all(values: list[Any]) -> None:
        for each, value in zip(arguments, values, strict=True):
            write(*each, value)

    functions = tuple(filter(re.compile(pattern).fullmatch, dir(_C)))
    return Setting(lambda: [*itertools.starmap(read, arguments)], write_all, functions)


_AUTOCAST = [("cpu",), ("cuda",)]
_PRECISIONS = [("generic", "all"), *itertools.product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn"))]
_ASKED = {
    "autocast": _for_each(
        _C.is_autocast_enabled, _C.set_autocast_enabled, _AUTOCAST, r"(is|set)_autocast_(cpu_)?enabled"
    ),
    "autocast dtype": _for_each(
        _C.get_autocast_dtype, _C.set_autocast_dtype, _AUTOCAST, r"[gs]et_autocast_([cg]pu_)?dtype|set_autocast_enabled"
    ),
    "autocast cache": _setting("is_autocast_cache_enabled", "set_autocast_cache_enabled"),
    "anomaly detection": Setting(
        lambda: (_C.is_anomaly_enabled(), _C.is_anomaly_check_nan_enabled()),
        lambda value: _C.set_anomaly_enabled(*value),
        ("is_anomaly_enabled", "is_anomaly_check_nan_enabled", "set_anomaly_enabled"),
    ),
    "deterministic algorithms": Setting(
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda value: _C._set_deterministic_algorithms(value[0], warn_only=value[1]),
        ("_get_deterministic_algorithms_warn_only", "_set_deterministic_algorithms"),
    ),
    "float32 precision": _for_each(
        _C._get_fp32_precision_getter, _C._set_fp32_precision_setter, _PRECISIONS, r"_[gs]et_fp32_precision_\w+"
    ),
    "number of threads": _setting("get_num_threads", "set_num_threads"),
    "multithreaded backward passes": _setting("_is_multithreading_enabled", "_set_multithreading_enabled"),
    "view replay": _setting("_is_view_replay_enabled", "_set_view_replay_enabled"),
    "sparse invariant checks": _setting("_check_sparse_tensor_invariants", "_set_check_sparse_tensor_invariants"),
    "cuDNN benchmark limit": _setting("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit"),
    "sync debug mode": _setting("_cuda_get_sync_debug_mode", "_cuda_set_sync_debug_mode"),
    **{
        name.replace("_", " "): _setting(f"_get_{name}", f"_set_{name}")
        for name in (
            *("float32_matmul_precision", "deterministic_fill_uninitialized_memory", "warnAlways", "qengine"),
            *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "onednn_allow_tf32"),
            *("linalg_preferred_backend", "cublaslt_prefer_grouped_gemm", "sm_carveout_experimental"),
        )
    },
    "profiling": Setting(_C._autograd._profiler_enabled, lambda _: None, ("_profiler_enabled",)),
}
ASKED_SETTINGS = {name: setting for name, setting in _ASKED.items() if setting is not None}


sync_debug_mode: Callable[[], int] = getattr(_C, "_cuda_get_sync_debug_mode", int)


def global_state_matcher() -> Callable[[], bool]:
    """One call that tests that all settings in IN_GLOBAL_STATE, and a few more, are as they are now."""
    return _C._dynamo.guards.GlobalStateGuard().check  # type: ignore[no-any-return]
