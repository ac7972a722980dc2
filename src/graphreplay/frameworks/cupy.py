"""The adapter for CuPy."""

import contextlib
import gc
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType
from typing import Any

import cupy
from cupy import cuda

from graphreplay.graph.adapters import DEFINES_KERNEL, Adapter, Memory, Objection
from graphreplay.graph.arena import ArenaBlock
from graphreplay.graph.current_streams import StreamHandle
from graphreplay.graph.layouts import Layout, span_of

_HANDLES = (cuda.Device, cuda.MemoryPointer, cuda.BaseMemory, cupy.RawModule)
_FFT = "cupy.cuda.cufft"  # importing it loads cuFFT
# Their kernels take the operands, the result and an indexer, in that order.
_UFUNCS = {"cupy_copy", *(each.name for each in vars(cupy).values() if isinstance(each, cupy.ufunc) and each.nout == 1)}
_STATISTICS = re.compile(r"\.(get_default_(pinned_)?memory_pool|(Pinned)?Memory(Async)?Pool)$")
_CUB = "_ZN3cub"
_DRAW_OUTSIDE = "Draw the numbers outside the graphed function, and pass them in."


class CupyAdapter(Adapter):
    array_type = cupy.ndarray
    packages = ("cupy", "cupy_backends")
    _caches = ("cupy._util",)

    def allocate(self, size: int) -> tuple[int, object]:
        pointer = cuda.alloc(size)
        return pointer.ptr, pointer

    def view(self, layout: Layout, owner: Any) -> Any:
        address, shape, strides, dtype, device = layout
        pointer = owner.data if isinstance(owner, cupy.ndarray) else owner
        if type(pointer) is not cuda.MemoryPointer or not pointer.ptr:
            # CuPy takes arrays to overlap only if their memories start at the same address.
            start, end = (owner.address, owner.address + owner.size) if type(owner) is ArenaBlock else span_of(layout)
            pointer = cuda.MemoryPointer(cuda.UnownedMemory(start, end - start, owner, device), 0)
        if address != pointer.ptr:
            pointer = cuda.MemoryPointer(pointer.mem, address - pointer.mem.ptr)
        return cupy.ndarray(shape, dtype, pointer, strides)

    def layout(self, array: Any) -> Layout:
        pointer = array.data
        return Layout(pointer.ptr, array.shape, array.strides, array.dtype, pointer.device_id)

    def current_stream(self) -> int:
        stream: int = cuda.get_current_stream().ptr
        return stream

    @contextlib.contextmanager
    def using_stream(self, stream: int) -> Iterator[None]:
        before = cuda.get_current_stream()
        try:
            with _stream_object(stream):
                yield
        finally:
            # The block's end goes back to the stream of the block around it, and so forgets one from `use`.
            if cuda.get_current_stream() is not before:
                before.use()

    @contextlib.contextmanager
    def capturing(self, allocate: Callable[[int], Memory], keep: Callable[[object], None]) -> Iterator[None]:
        device, plans = cuda.get_device_id(), cupy.fft.config.get_plan_cache()

        def allocator(size: int) -> Any:
            block = allocate(size)
            return cuda.MemoryPointer(cuda.UnownedMemory(block.address, size, block, device), 0)

        # Only its text gives the cache's count of hits.
        before = repr(plans)
        with cuda.using_allocator(allocator):
            yield
        # A transform reads its plan's tables, and the cache frees plans that it has no room for.
        if _FFT in sys.modules:
            keep(sys.modules[_FFT].get_current_plan())
            keep([node.plan for _, node in plans if repr(plans) != before])

    def objection(self, name: str) -> Objection | None:
        if name.startswith("cupy.random."):
            call = f"cupy.random.{name.rpartition('.')[2]}"
            return "host_random", f"it uses {call}, whose seed or state is kept on the host", _DRAW_OUTSIDE
        if _STATISTICS.search(name):
            return "opaque_state", "it uses a memory pool or its statistics", "Do that outside the graphed function."
        return DEFINES_KERNEL if name.endswith(".vectorize.__init__") else None

    def _launches(self, function: object) -> bool | None:
        cls = type(function)
        if isinstance(function, BuiltinFunctionType) and str(function.__module__).startswith("cupy_backends.cuda.api"):
            return function.__name__.endswith("Async") or function.__name__.startswith("launch") or None
        if cls.__name__.endswith(("Kernel", "Function")) and str(cls.__module__).startswith(("cupy.", "cupyx.")):
            return cls in (cupy.RawKernel, cuda.Function)
        return None

    def _loaded_kernels(self) -> list[object]:
        # `clear_memo` drops them, from caches that Python cannot reach.
        return [each for each in gc.get_objects() if type(each) is cuda.Function]

    def _trim(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def _understands(self, value: object) -> bool:
        return issubclass(type(value), _HANDLES) or type(value).__module__ == _FFT

    def _footprint(self, kernel: str, parameters: Sequence[Sequence[int]]) -> tuple[list[int], list[int]] | None:
        if kernel.startswith(_CUB):
            return [], [word for words in parameters for word in words]
        # An array starts with its address.
        (name, has_types, _), firsts = kernel.partition("__"), [words[0] for words in parameters if words]
        if has_types and name in _UFUNCS:
            return firsts[:-2], firsts[-2:-1]
        return ([], firsts) if kernel.startswith("cupy_") else None

    def _full(self, shape: tuple[int, ...], value: Any, dtype: Any) -> Any:
        return cupy.full(shape, value, dtype)


def _stream_object(stream: int) -> Any:
    if stream in (0, 1, 2):
        return cuda.Stream.ptds if stream == 2 else cuda.Stream.null
    if hasattr(cuda.Stream, "from_external"):
        return cuda.Stream.from_external(StreamHandle(stream))
    return cuda.ExternalStream(stream)
