"""Every private PyTorch call that the adapter makes, and every difference between versions."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

# PyTorch 2.11 puts the default generator into capture mode for all threads, so that their random ops raise.
# Its allocator also takes a capture made by the driver, which leaves the generator alone. Later ones do not.
DRIVER_CAN_CAPTURE = VERSION < (2, 12)
# Destroying one of its graphs frees the cuBLAS workspace of all that were captured on the same stream.
GRAPHS_FREE_WORKSPACES = VERSION >= (2, 12)
# Before this, a capture can draw only from the default generator and those registered with it.
CAPTURE_FINDS_GENERATORS = VERSION >= (2, 14)

OpOverload: Any = torch._ops.OpOverload
storage_id: Callable[[torch.Tensor], int] = _C._storage_id
increment_versions: Callable[[Iterable[torch.Tensor]], None] = _C._increment_version
copy_all: Callable[[list[torch.Tensor], list[torch.Tensor]], object] = torch._foreach_copy_
untraced: Callable[[], contextlib.AbstractContextManager[object]] = _C._DisableTorchDispatch


def raw_storage_id(storage: Any) -> int:
    return int(storage._cdata)


def tensor_address(tensor: torch.Tensor) -> int:
    """Where the C++ tensor is."""
    return int(tensor._cdata)


def schema_of(op: Any) -> Any:
    return op._schema


def has_kernel(op: Any, key: str) -> bool:
    name = op.name()
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key))


def decompose(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The op's C++ definition in terms of other ops, which is what runs outside inference mode too."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


class DispatchMode(TorchDispatchMode):
    """A mode that leaves compiled code compiled, and touches none of the flags that threads share."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle
        # The base class would do this always, at the price of a second spent importing the compiler.
        if "torch._dynamo" in sys.modules:
            self._handle = torch.compiler.disable(handle)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A tensor subclass first turns the op into ops on plain tensors, which come back here.
        if any(cls.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl for cls in types):
            return NotImplemented
        return self._handle(op, args, kwargs or {})

    def __enter__(self) -> "DispatchMode":
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _C._pop_torch_dispatch_stack(None)


_skip = _C._dynamo.eval_frame


def never_compile(code: Any) -> None:
    """Keep torch.compile away from this code, and from all that it calls."""
    _skip.set_code_exec_strategy(code, _skip._FrameExecStrategy(_skip._FrameAction.SKIP, _skip._FrameAction.SKIP))


never_compile(DispatchMode.__torch_dispatch__.__code__)


@contextlib.contextmanager
def visible_literals() -> Iterator[None]:
    """Makes `torch.tensor(1, device="cuda")` a host tensor and a copy, which a dispatch mode can see."""
    before = _C._only_lift_cpu_tensors()
    _C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        _C._set_only_lift_cpu_tensors(before)


def function_modes() -> tuple[str, ...]:
    """The default device is set through such a mode, and any other may change what ops do."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return tuple(str(mode.device) if type(mode).__name__ == "DeviceContext" else "other" for mode in modes)


function_mode_count: Callable[[], int] = _C._len_torch_function_stack
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
in_function_transform: Callable[[], bool] = _C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = _C._is_tracing
forward_ad_level: Callable[[], Any] = functools.partial(vars(torch.autograd.forward_ad).get, "_current_level")


def _pair(name: str) -> tuple[Any, Any]:
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")


def _precision(backend: str, op: str) -> Any:
    return tuple(
        functools.partial(call, backend, op) for call in (_C._get_fp32_precision_getter, _C._set_fp32_precision_setter)
    )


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
LAYER_SETTINGS = frozenset(name for name in KERNEL_SETTINGS if re.search("cuDNN|convolution|RNN|attention", name))
CPU_KERNEL_SETTINGS = {
    "oneDNN enabled": _pair("mkldnn_enabled"),
    "float32 oneDNN matmul precision": _precision("mkldnn", "matmul"),
}
CUDA_KERNEL_SETTINGS = {"BLAS library": _pair("blas_preferred_backend")}
# Comparing two pybind11 enums takes longer than reading all other settings.
QUICKER_READERS: dict[str, Callable[[], Any]] = {"BLAS library": lambda: _C._get_blas_preferred_backend().value}
IN_GLOBAL_STATE = {
    *("grad mode", "autocast", "autocast dtype", "default dtype", "deterministic algorithms"),
    *("float32 matmul precision", "fp16 reduced-precision reduction", "bf16 reduced-precision reduction"),
}


def global_state_matcher() -> Callable[[], bool]:
    """One call that tests that all settings in IN_GLOBAL_STATE, and a few more, are as they are now."""
    return _C._dynamo.guards.GlobalStateGuard().check  # type: ignore[no-any-return]


CURRENT_DEVICE = -1
# These exist only in CUDA builds.
current_raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", None)  # type: ignore[assignment]
is_capturing: Callable[[], bool] = getattr(_C, "_cuda_isCurrentStreamCapturing", None)  # type: ignore[assignment]


def begin_allocating_from(device: int, pool: Any) -> None:
    """Send this thread's allocations to the pool, and take a reference to it."""
    _C._cuda_beginAllocateCurrentThreadToPool(device, pool)


def end_allocating_from(device: int, pool: Any) -> None:
    _C._cuda_endAllocateToPool(device, pool)


def release_pool(device: int, pool: Any) -> None:
    _C._cuda_releasePool(device, pool)


def forget_pinned_pools() -> None:
    """PyTorch's own capture makes a pool of pinned memory too, whose records go only with that whole cache."""
    _C._host_emptyCache()


def report_capturing_when(condition: Callable[[], bool]) -> None:
    """Make `torch.cuda.is_current_stream_capturing()` also true under this condition."""
    graphs: Any = torch.cuda.graphs
    original = graphs._cuda_isCurrentStreamCapturing
    graphs._cuda_isCurrentStreamCapturing = lambda: condition() or (torch.cuda.is_initialized() and original())


def unobserved() -> contextlib.AbstractContextManager[object]:
    """Reading a tensor's metadata runs no subclass's code and no function mode."""
    return _C.DisableTorchFunction()  # type: ignore[no-any-return]


def same_generator(first: Any, second: Any) -> bool:
    """An op's argument is a new Python object for the same C++ generator."""
    return bool(first._cdata == second._cdata)


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def tensor_matcher(examples: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that tensors are distinct, and have these ones' class, layout, flags, dtype, device and strides."""
    sizes, strides = [list(each.shape) for each in examples], [list(each.stride()) for each in examples]
    guards = _C._dynamo.guards.TensorGuards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


def quick_empty_strided(device: torch.device) -> Callable[..., torch.Tensor] | None:
    """A function of shape, strides and dtype that skips the dispatcher. It allocates on the current device."""
    return _C._dynamo.guards._empty_strided_cuda if device.type == "cuda" and device.index == current_device() else None


def compiled_guards(code: Any) -> tuple[Any, str] | None:
    """For code that torch.compile rewrote: the original code, and the text of the rewritten one's guards."""
    original = sys.modules["torch._dynamo.utils"].orig_code_map.get(code)
    if original is None:
        return None
    entries = _skip._debug_get_cache_entry_list(original)
    return original, "\n".join(str(entry.guard_manager) for entry in entries if entry.code is code)


COMPILER_HINTS = ("_dynamo_", "_has_dynamo_", "_specialize_on")
INDUCTOR_ENTRY = "CompiledFxGraph.__call__"


def inductor_writes(variables: dict[str, Any]) -> list[Any]:
    """Given the local variables at the start of INDUCTOR_ENTRY: the inputs that its kernels write."""
    return [variables["inputs"][index] for index in variables["self"].mutated_input_idxs]


@contextlib.contextmanager
def allocator_history() -> Iterator[None]:
    """Have the allocator list what it does. A history that the user keeps goes on as it was."""
    memory: Any = torch.cuda.memory
    ours, label = not _C._cuda_isHistoryEnabled(), memory._get_memory_metadata()
    if ours:
        memory._record_memory_history("all", context=None, stacks="python")
    try:
        yield
    finally:
        label_allocations(label)
        if ours:
            memory._record_memory_history(None)


def label_allocations(label: str) -> None:
    _C._cuda_setMemoryMetadata(label)


def history_entries(device: int) -> list[dict[str, Any]]:
    return list(_C._cuda_memorySnapshot(None)["device_traces"][device])


def pool_segments(pool: Any) -> list[dict[str, Any]]:
    """`memory_snapshot(pool)` drops a reference to the id, which corrupts the heap from the 257th pool on."""
    return [each for each in _C._cuda_memorySnapshot(None)["segments"] if each["segment_pool_id"] == pool]


def bytes_freed(device: int) -> int:
    return int(_C._cuda_memoryStats(device)["requested_bytes"]["all"]["freed"])


def module_call_is_plain(cls: Any) -> bool:
    """Whether calling such a module runs only hooks and `forward`."""
    module = torch.nn.Module
    return cls.__call__ is module._wrapped_call_impl and cls._call_impl is module._call_impl


_modules: Any = torch.nn.modules.module
# While all of these are empty, in a module's dict and globally, calling the module is calling its `forward`.
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(getattr(_modules, f"_global{name}") for name in MODULE_HOOKS)
call_with_hooks: Callable[..., Any] = torch.nn.Module._call_impl
COMPILED_CALL = "_compiled_call_impl"
# These change only together with the hooks that they describe.
HOOK_DETAILS = frozenset(
    {"_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"}
)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


VERSION_NAME = "_version"


def script_module_of(value: Any) -> Any:
    """The C++ module behind a TorchScript module or method, or None."""
    if type(value) is _C.ScriptMethod:
        return value.owner
    return value if type(value) is _C.ScriptModule else None


def script_attributes(module: Any) -> list[tuple[str, Any]]:
    """With those of its submodules, by dotted names."""
    return list(_C._jit_debug_module_iterators(module)["named_attributes_r"])
