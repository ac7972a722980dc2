"""What a finished graph's nodes show of the memory that they use."""

import gc
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphreplay.driver import device_memory, nodes
from graphreplay.driver.parameters import KernelParameters, NodeParameters, parameter_info_fault, parameters_of
from graphreplay.graph.adapters import Adapter
from graphreplay.graph.layouts import Layout, span_of
from graphreplay.ir.program import Block, Buffer, Instruction, Kind, Opaque, View
from graphreplay.ir.source import Source
from graphreplay.ir.spans import Region, Span
from graphreplay.reasons import refuse

_KINDS = {"kernel", "memcpy", "memset", "empty"}
_UPDATE_DRIVER = "Update the NVIDIA driver."
_LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 24, 1 << 57


def launches_of(
    opaque: Iterable[tuple[Instruction, Sequence[Any]]],
    adapters: Sequence[Adapter],
    modes: Mapping[int, Sequence[str]],
    made: Region,
    state: Region,
) -> dict[Instruction, Block]:
    """Splits opaque launches, given with their nodes, into one for each. That is understood if its writes are known.

    The `modes` say of some CUDA functions which parameters they read ("r") and write ("w"). Adapters know of others.
    An address stands for the whole block of the `made` memory that it lies in, or outside that for its allocation.
    """
    buffers: dict[Span, View] = {}

    def views(words: Iterable[int]) -> tuple[View, ...]:
        spans = [span for word in words if (span := _around(word, made))]
        for start, end in (each for each in spans if each not in buffers):
            kind = Kind.TEMPORARY if made.around(start) else Kind.STATE
            buffers[start, end] = Buffer(kind, len(buffers), end - start, start).whole()
        return tuple(buffers[each] for each in spans)

    def launch_of(source: Source, index: int, node: Any) -> Instruction:
        name = nodes.name_of(node)
        read, written = _addresses(node, name, adapters, modes)
        reads, writes = views(read), views(written)
        launch = Opaque(name=name, source=source, nodes=range(index, index + 1), reads=reads, writes=writes)
        # Memory that is no array's could not be backed up.
        is_known = all(made.around(word) or state.around(word) or not _around(word, made) for word in written)
        launch.operands, launch.is_understood = tuple(dict.fromkeys(reads + writes)), bool(writes) and is_known
        return launch

    return {x: [launch_of(x.source, *each) for each in zip(x.nodes, handles, strict=True)] for x, handles in opaque}


def unknown_writer(launches: Block) -> str | None:
    """A note on the first that is not understood."""
    unknown = next((each for each in launches if not each.is_understood), None)
    return None if unknown is None else f"nothing says what the kernel {unknown.name[:40]} writes"


def _addresses(
    node: Any, name: str, adapters: Sequence[Adapter], modes: Mapping[int, Sequence[str]]
) -> tuple[list[int], list[int]]:
    """The words that may point into what it reads, and into what it writes. None of either if that is unknown."""
    found = parameters_of(node)
    parameters = _split(found)
    if not isinstance(found, KernelParameters):
        # A copy or a fill has its destination last.
        return [each[0] for each in parameters[:-1]], [each[0] for each in parameters[-1:]]
    if found.function not in modes or len(modes[found.function]) > len(parameters):
        return next(filter(None, (each._footprint(name, parameters) for each in adapters)), ([], []))
    # A compiler may add parameters for scratch memory.
    pairs = list(zip(parameters, itertools.chain(modes[found.function], itertools.repeat("w")), strict=False))
    return [words[0] for words, mode in pairs if mode == "r"], [words[0] for words, mode in pairs if mode == "w"]


def _split(found: NodeParameters | None) -> list[Sequence[int]]:
    if not isinstance(found, KernelParameters):
        return [[word] for word in found.words] if found else []
    ends = itertools.accumulate(found.lengths)
    return [found.words[end - size : end] for end, size in zip(ends, found.lengths, strict=True)]


def _around(word: int, blocks: Region) -> Span | None:
    return (blocks.around(word) or device_memory.allocation_around(word)) if _could_be_address(word) else None


def _could_be_address(word: int) -> bool:
    return _LOWEST_ADDRESS <= word < _HIGHEST_ADDRESS


def check_host_copies(handles: Iterable[Any]) -> None:
    if any(nodes.kind_of(node) == "memcpy" and nodes.copies_with_host(node) for node in handles):
        raise refuse("host_array", "it copies between the host and the device")


def check(handles: Sequence[Any], known: Region, types: tuple[type, ...], layout_of: Callable[[Any], Any]) -> None:
    """Refuses nodes that involve the host, or that use an array outside the `known` memory."""
    check_host_copies(handles)
    unknown: set[int] = set()
    for node in handles:
        kind = nodes.kind_of(node)
        if kind not in _KINDS:
            raise refuse("foreign_code", f"its graph has a {kind} node, which cannot be replayed safely")
        if kind == "kernel" and (fault := parameter_info_fault()):
            raise refuse("version", f"the arrays of its kernels cannot be checked: {fault}", _UPDATE_DRIVER)
        # Further into a struct, a field that was never set can hold some earlier array's address.
        words = [each[0] for each in _split(parameters_of(node)) if each and _could_be_address(each[0])]
        # An array's end counts too if another array starts there, since nothing tells which of the two is meant.
        unknown.update(word for word in words if not known.around(word))
    if any(map(device_memory.is_pinned, unknown)):
        raise refuse("host_array", "it gives a kernel pinned host memory, which a replay could find changed or freed")
    # Libraries keep tables, and users raw buffers, that are no arrays and that no call replaces.
    addresses = Region((word, word + 1) for word in unknown if device_memory.allocation_around(word))
    for array in gc.get_objects() if addresses else ():
        layout: Layout | None = layout_of(array) if issubclass(type(array), types) else None
        if layout is not None and addresses.touches(*span_of(layout)):
            message = f"it uses an array of shape {layout.shape} that is kept where no guard can see it"
            raise refuse("unreachable_tensor", message)
