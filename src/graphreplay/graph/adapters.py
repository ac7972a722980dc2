"""`Adapter`, through which an array library describes itself, and the list of registered adapters."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from types import FrameType, ModuleType
from typing import Any, Protocol

from graphreplay.driver import devices
from graphreplay.errors import InputError
from graphreplay.graph.layouts import Layout, layout_by_interface

Objection = tuple[str, str, str]  # a reason's kind, message and fix
DEFINES_KERNEL = "foreign_code", "it defines a kernel on each call", "Define it once, outside the graphed function."


class Memory(Protocol):
    """Valid while this object lives."""

    address: int


class Adapter:
    """Subclass it, and pass an instance to `register`. The first two attributes and methods are required."""

    array_type: type
    packages: tuple[str, ...]  # a function that reaches one of these modules uses the library
    _caches: tuple[str, ...] = ()  # modules whose functions can keep an array where nothing could drop it again

    def allocate(self, size: int) -> tuple[int, object]:
        """New memory from the library's own allocator, for use on its current stream: the address and an owner."""
        raise NotImplementedError

    def view(self, layout: Layout, owner: object) -> Any:
        """An array on that memory, which keeps `owner` alive."""
        raise NotImplementedError

    @property
    def internals(self) -> tuple[str, ...]:
        """The modules whose code and objects only launch kernels. Their state is not guarded."""
        return self.packages

    def layout(self, array: Any) -> Layout | None:
        """None for an array that is not in device memory."""
        layout = layout_by_interface(array, devices.current_device())
        return layout if layout.device >= 0 else None

    def current_stream(self) -> int | None:
        """None if the library has no such thing, so that each launch names `graphreplay.current_stream()`."""
        return None

    def using_stream(self, stream: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def capturing(
        self, allocate: Callable[[int], Memory], keep: Callable[[object], None]
    ) -> contextlib.AbstractContextManager[object]:
        """In the block, this thread's new arrays get their memory from `allocate`. The graph holds what is kept."""
        return contextlib.nullcontext()

    def objection(self, name: str) -> Objection | None:
        """Why a replay cannot replace a call of the function, or a use of the class, with this full name."""
        return None

    def _objection_at(self, frame: FrameType) -> Objection | None:
        return self.objection(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}")

    def _understands(self, value: object) -> bool:
        """Whether holding this object of the internals is all the guard that it needs."""
        return False

    def _stream_of_launch(self, frame: FrameType) -> int | None:
        """If this frame is about to launch a kernel on a stream that its caller named."""
        return None

    def _launches(self, function: object) -> bool | None:
        """For a native callable that can be given a stream: whether each call of it launches something."""
        return None

    def _loaded_kernels(self) -> list[object]:
        """The objects that unload a kernel when they go, if the library's caches can be told to drop them."""
        return []

    def _trim(self) -> None:
        """Give back the memory that the library caches."""

    def _footprint(self, kernel: str, parameters: Sequence[Sequence[int]]) -> tuple[list[int], list[int]] | None:
        """For one of its own kernels: the words that may point into memory that it reads, and that it writes."""
        return None

    def _full(self, shape: tuple[int, ...], value: Any, dtype: Any) -> Any:
        raise NotImplementedError(f"{self.array_type.__name__} arrays cannot be filled")


_TAKEN = ("builtins", "numpy", "torch")  # modules whose classes mean something else to the decorator
# Those of libraries that are imported, as far as `present` has seen.
active: list[Adapter] = []
# For the built-in ones: a module, and how to make its adapter once that is imported.
awaited: dict[str, Callable[[], Adapter]] = {}


def register(adapter: Adapter) -> None:
    """From now on, graphed functions and manual graphs work with this library. It replaces one for the same type."""
    if not isinstance(adapter, Adapter):
        raise InputError(f"register takes an instance of a subclass of Adapter, not {adapter!r}.")
    cls = getattr(adapter, "array_type", None)
    if not isinstance(cls, type) or any(
        each.__module__.partition(".")[0] in _TAKEN for each in (cls, *cls.__mro__[:-1])
    ):
        raise InputError(f"The adapter's array_type must be a class of the library's own, not {cls!r}.")
    for name in ("packages", "internals"):
        modules = getattr(adapter, name, None)
        if type(modules) is not tuple or not modules or not all(each and type(each) is str for each in modules):
            raise InputError(f"The adapter's {name} must be a tuple of module names, not {modules!r}.")
    for name in ("allocate", "view"):
        if getattr(type(adapter), name) is getattr(Adapter, name) or not callable(getattr(adapter, name)):
            raise InputError(f"The adapter must define {name}().")
    active[:] = [adapter, *(each for each in present() if each.array_type is not adapter.array_type)]


def present() -> list[Adapter]:
    if not awaited.keys().isdisjoint(sys.modules.keys()):
        for name in list(awaited):
            module = sys.modules.get(name)
            is_ready = isinstance(module, ModuleType) and not getattr(module.__spec__, "_initializing", False)
            if is_ready and (make := awaited.pop(name, None)):
                # A mock of the library, as in a build of docs, has nothing to adapt.
                with contextlib.suppress(Exception):
                    active.append(make())
    return active


def adapter_of(value: object) -> Adapter | None:
    cls = type(value)
    for adapter in active:
        if issubclass(cls, adapter.array_type):
            return adapter
    return None
