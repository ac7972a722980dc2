"""Private PyTorch calls, and every difference between versions. The `private_*` files have those on one subject."""

import contextlib
import ctypes
import functools
import operator
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

# PyTorch 2.11 puts the default generator into capture mode for all threads, so that their random ops raise.
# Its allocator also takes a capture made by the driver, which leaves the generator alone. Later ones do not.
DRIVER_CAN_CAPTURE = VERSION < (2, 12)
# Before this, a capture can draw only from the default generator and those registered with it.
CAPTURE_FINDS_GENERATORS = VERSION >= (2, 14)
# The releases on which the GPU tests have run. Any other is tested on the user's GPU before its first capture.
IS_TESTED_ON_GPU = VERSION == (2, 11)

OpOverload: Any = torch._ops.OpOverload
storage_id: Callable[[torch.Tensor], int] = _C._storage_id
increment_versions: Callable[[Iterable[torch.Tensor]], None] = _C._increment_version
copy_all: Callable[[list[torch.Tensor], list[torch.Tensor]], object] = torch._foreach_copy_
untraced: Callable[[], contextlib.AbstractContextManager[object]] = _C._DisableTorchDispatch
# Reading a tensor's metadata in this block runs no subclass's code and no function mode.
unobserved: Callable[[], contextlib.AbstractContextManager[object]] = _C.DisableTorchFunction
raw_storage_id: Callable[[Any], int] = operator.attrgetter("_cdata")
# Where the C++ tensor is.
tensor_address: Callable[[torch.Tensor], int] = operator.attrgetter("_cdata")
# An op's argument is a new Python object for the same C++ generator.
generator_id: Callable[[Any], int] = operator.attrgetter("_cdata")
schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
is_view: Callable[[torch.Tensor], bool] = operator.methodcaller("_is_view")
# Such a tensor has a storage with a size and no memory.
is_zero_tensor: Callable[[torch.Tensor], bool] = operator.methodcaller("_is_zerotensor")
set_conjugated: Callable[[torch.Tensor, bool], None] = _C._set_conj
set_negated: Callable[[torch.Tensor, bool], None] = _C._set_neg


def clone_all(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """For floating-point tensors, in one launch."""
    return torch._foreach_mul(tensors, 1)


def storage_holders(tensor: torch.Tensor) -> int:
    """Grows with each tensor on its storage, and with each reference that C++ has to the tensor itself."""
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata) + _C.TensorBase._use_count(tensor))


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


@contextlib.contextmanager
def without_mode(mode: DispatchMode) -> Iterator[None]:
    """Any modes above it stay."""
    stack = [_C._get_dispatch_stack_at(index) for index in range(dispatch_mode_count())]
    above = stack[stack.index(mode) + 1 :] if mode in stack else None
    if above is not None:
        _replace_top_modes(len(above) + 1, above)
    try:
        yield
    finally:
        if above is not None:
            _replace_top_modes(len(above), [mode, *above])


def _replace_top_modes(count: int, modes: list[Any]) -> None:
    for _ in range(count):
        _C._pop_torch_dispatch_stack(None)
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)


_skip = _C._dynamo.eval_frame


def never_compile(code: Any) -> None:
    """Keep torch.compile away from this code, and from all that it calls."""
    _skip.set_code_exec_strategy(code, _skip._FrameExecStrategy(_skip._FrameAction.SKIP, _skip._FrameAction.SKIP))


never_compile(DispatchMode.__torch_dispatch__.__code__)
# None outside compiled code. A profile hook does not see a C function that `partial` calls.
compiler_callback: Callable[[], object] = functools.partial(_skip.get_eval_frame_callback)


def leave_frame_uncompiled(code: Any) -> None:
    """Unlike after `never_compile`, this code can tell that its caller is compiled."""
    _skip.set_code_exec_strategy(code, _skip._FrameExecStrategy(_skip._FrameAction.SKIP, _skip._FrameAction.DEFAULT))


@contextlib.contextmanager
def visible_literals() -> Iterator[None]:
    """Makes `torch.tensor(1, device="cuda")` a host tensor and a copy, which a dispatch mode can see."""
    before = _C._only_lift_cpu_tensors()
    _C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        _C._set_only_lift_cpu_tensors(before)


def traced() -> contextlib.AbstractContextManager[object]:
    """Undoes `untraced`."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Python, False)  # type: ignore[no-any-return]


def modes_are_bypassed() -> bool:
    """As they are while PyTorch makes a tensor from a list."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.PythonTLSSnapshot))


def function_modes() -> tuple[str, ...]:
    """The default device is set through such a mode, and any other may change what ops do."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return tuple(str(mode.device) if type(mode).__name__ == "DeviceContext" else "other" for mode in modes)


function_mode_count: Callable[[], int] = _C._len_torch_function_stack
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
in_function_transform: Callable[[], bool] = _C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = _C._is_tracing
is_profiling: Callable[[], object] = _C._autograd._profiler_enabled
forward_ad_level: Callable[[], Any] = functools.partial(vars(torch.autograd.forward_ad).get, "_current_level")


# These change from call to call, or are reset by a call.
MEMORY_STATISTICS = re.compile(
    r"_cuda_(hostM|m)emory(Stats|Snapshot)|_(cuda|accelerator)_reset(Peak|Accumulated)\w+|cudaMemGetInfo"
    r"|_accelerator_get(DeviceStats|MemoryInfo)"
)
SWITCH_CACHING = "_cuda_cudaCachingAllocator_enable"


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


def has_present_deleter(tensor: torch.Tensor) -> bool:
    """Whether the allocator still works as it did when it made this tensor: with its cache, or without."""
    return bool(_C._has_Standard_Deleter(tensor.untyped_storage()._cdata))


def allocation_count(device: int) -> int:
    """It stays the same while the allocator's cache is off."""
    return int(_C._cuda_memoryStats(device)["allocation"]["all"]["allocated"])


def register_generators(graph: Any, generators: Sequence[torch.Generator]) -> None:
    for generator in () if CAPTURE_FINDS_GENERATORS else generators:
        graph.register_generator_state(generator)


def set_up_generators(generators: Sequence[Any]) -> None:
    """During a capture. Otherwise each one's first draw would do this, using the default stream. It draws nothing."""
    with untraced():
        for generator in generators if CAPTURE_FINDS_GENERATORS else ():
            generator.philox_state(0)


fft_plan_count: Callable[[int], int] = torch._cufft_get_plan_cache_size
fft_plan_limit: Callable[[int], int] = torch._cufft_get_plan_cache_max_size


def around_freeing_fft_plans(context: Callable[[int], contextlib.AbstractContextManager[object]]) -> None:
    """From now on, a device's plan cache is cleared or resized inside `context(device)`."""

    def wrapped(function: Callable[..., None]) -> Callable[..., None]:
        def wrapper(device: int, *args: Any) -> None:
            with context(device):
                function(device, *args)

        return wrapper

    torch._cufft_clear_plan_cache = wrapped(torch._cufft_clear_plan_cache)
    limit = vars(torch.backends.cuda.cuFFTPlanCache)["max_size"]
    torch._cufft_set_plan_cache_max_size = limit.setter = wrapped(limit.setter)


def forget_pinned_pools() -> None:
    """PyTorch's own capture makes a pool of pinned memory too, whose records go only with that whole cache."""
    _C._host_emptyCache()


@functools.cache
def report_capturing_when(condition: Callable[[], bool]) -> None:
    """Make `torch.cuda.is_current_stream_capturing()` also true under this condition."""
    graphs: Any = torch.cuda.graphs
    original = graphs._cuda_isCurrentStreamCapturing
    graphs._cuda_isCurrentStreamCapturing = lambda: condition() or (torch.cuda.is_initialized() and original())


def borrowed_storage(address: int, device: torch.device, size: int) -> Any:
    """It does not own its memory."""
    return _C._construct_storage_from_data_pointer(address, device, size)


def tensor_matcher(examples: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that tensors are distinct, and have these ones' class, layout, flags, dtype, device and strides."""
    sizes, strides = [list(each.shape) for each in examples], [list(each.stride()) for each in examples]
    guards = _C._dynamo.guards.TensorGuards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


def quick_empty_strided(device: torch.device) -> Callable[..., torch.Tensor] | None:
    """A function of shape, strides and dtype that skips the dispatcher. It allocates on the current device."""
    return _C._dynamo.guards._empty_strided_cuda if device.type == "cuda" and device.index == current_device() else None


# From a tensor, a shape, strides and an offset: a tensor on its storage that is no view, made without the dispatcher.
reinterpret: Callable[..., torch.Tensor] = _C._dynamo.guards._reinterpret_tensor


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


flash_attention: Callable[..., Any] = torch._scaled_dot_product_flash_attention


def picks_cudnn_attention(**arguments: Any) -> bool:
    return bool(torch._fused_sdp_choice(**arguments) == int(_C._SDPBackend.CUDNN_ATTENTION))


def forward_hooks_of(module: torch.nn.Module) -> list[Any]:
    """The global ones too."""
    own, shared = vars(module), _modules
    kinds = (
        own["_forward_hooks"],
        own["_forward_pre_hooks"],
        shared._global_forward_hooks,
        shared._global_forward_pre_hooks,
    )
    return [hook for hooks in kinds for hook in hooks.values()] if any(kinds) else []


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
MODULE_CALL_CODE = torch.nn.Module._wrapped_call_impl.__code__  # runs that call if there is one, and else the own
own_call_of: Callable[[Any], Callable[..., Any]] = operator.attrgetter("_call_impl")
FSDP_MARK = "_is_fsdp_managed_module"  # in the dict of each module whose parameters FSDP moves
submodules_of: Callable[[Any], dict[str, Any]] = operator.attrgetter("_modules")
# These change only together with the hooks that they describe.
HOOK_DETAILS = frozenset(
    {"_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"}
)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_versions(pairs: Iterable[tuple[torch.Tensor, int]]) -> None:
    for tensor, version in pairs:
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))


VERSION_NAME = "_version"
# It reads versions only to put them back.
_keeping = torch.autograd.grad_mode._unsafe_preserve_version_counter.__init__.__code__
VERSION_KEEPING_CODE = [_keeping, *(each for each in _keeping.co_consts if isinstance(each, CodeType))]


def script_module_of(value: Any) -> Any:
    """The C++ module behind a TorchScript module or method, or None."""
    if type(value) is _C.ScriptMethod:
        return value.owner
    return value if type(value) is _C.ScriptModule else None


def script_attributes(module: Any) -> list[tuple[str, Any]]:
    """With those of its submodules, by dotted names."""
    return list(_C._jit_debug_module_iterators(module)["named_attributes_r"])


def op_for_lists(name: str) -> Any:
    return getattr(torch, f"_foreach_{name}")


def is_materializing(frame: FrameType) -> bool:
    return frame.f_code.co_qualname == "UninitializedTensorMixin.materialize"


def use_count(tensor: torch.Tensor) -> int:
    """It is 1 while only Python holds the tensor."""
    return int(_C.TensorBase._use_count(tensor))


def is_in_torchscript() -> bool:
    return bool(_C._profiler.symbolize_tracebacks([_C._profiler.gather_traceback(False, True, False)])[0])


# They only number classes and compiled graphs.
_COUNTERS = {"torch.autograd.function": "AUTOGRAD_FUNCTION_COUNTER", "torch._higher_order_ops.wrap": "uid"}


def is_counter(value: object) -> bool:
    return any(value is getattr(sys.modules.get(module), name, None) for module, name in _COUNTERS.items())


# A module has a version of its own, which has the name of a tensor's.
MODULE_VERSION_CODE = torch.nn.Module.state_dict.__code__
# The transforms of torch.func call this. It raises if there are any hooks.
FORBID_SAVED_TENSOR_HOOKS = "_saved_tensors_hooks_disable"
allow_saved_tensor_hooks: Callable[[], None] = _C._autograd._saved_tensors_hooks_enable
is_transformed: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
ZERO_TENSOR = "_efficientzerotensor"
CUDNN_RNN, CUDNN_RNN_BACKWARD, FLATTEN_WEIGHTS = "_cudnn_rnn", "_cudnn_rnn_backward", "_cudnn_rnn_flatten_weight"


def without_own_history(tensor: torch.Tensor) -> torch.Tensor:
    """For a tensor of a `torch.func` transform. Unlike `detach`, it keeps what is tracked outside that transform."""
    functorch = _C._functorch
    return functorch._wrap_for_grad(functorch.get_unwrapped(tensor), functorch.maybe_get_level(tensor))  # type: ignore[no-any-return]


def stream_of_record() -> Any:
    """For use under the profile hook: the stream on which `torch.cuda.Event.record` is about to record, or None."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((each.f_locals["stream"] for each in frames if each.f_code is torch.cuda.Event.record.__code__), None)


_NO_TIMING = 2  # cudaEventDisableTiming
# After a generator's lock and device come its dispatch keys, and then only aligned pointers and this flag.
_GENERATOR_FLAG_OFFSETS = range(72, 112, 8)


def _byte_at(address: int) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(address)


@functools.cache
def _timing_offset() -> int | None:
    """Of the flags in an event's object. Making an event calls no CUDA."""
    timed, untimed = torch.cuda.Event(enable_timing=True), torch.cuda.Event()
    offsets = range(object.__basicsize__, _C._CudaEventBase.__basicsize__, 4)
    found = [x for x in offsets if (_byte_at(id(timed) + x).value, _byte_at(id(untimed) + x).value) == (0, _NO_TIMING)]
    return found[0] if len(found) == 1 else None


def is_timing_event(value: object) -> bool:
    if not issubclass(type(value), torch.cuda.Event) or (offset := _timing_offset()) is None:
        return False
    return not _byte_at(id(value) + offset).value & _NO_TIMING


@functools.cache
def dropout_seeded_flag(device: int) -> ctypes.c_uint8:
    """The byte of a GPU's generator that cuDNN's dropout sets as it takes a seed, and that seeding clears.

    The first call must come while it is set, and outside a capture. Raises LookupError if it is not found.
    """
    default, sample = torch.cuda.default_generators[device], torch.Generator(torch.device("cuda", device))
    for offset in _GENERATOR_FLAG_OFFSETS:
        flag, copy = _byte_at(generator_id(default) + offset), _byte_at(generator_id(sample) + offset)
        if (flag.value, copy.value) == (1, 0):
            copy.value = 1
            sample.manual_seed(0)
            is_cleared, copy.value = not copy.value, 0
            if is_cleared:
                return flag
    raise LookupError
