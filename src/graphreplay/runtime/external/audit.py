"""What a finished graph's nodes show of the memory that they use."""

import gc
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphreplay.driver import about, memory, nodes
from graphreplay.driver.parameters import Kernel, parameters_of
from graphreplay.graph.adapters import Adapter
from graphreplay.graph.arrays import Layout, span_of
from graphreplay.ir.spans import Region, Span
from graphreplay.passes.trace import Unit
from graphreplay.reasons import refuse

_KINDS = {"kernel", "memcpy", "memset", "empty"}
_UPDATE_DRIVER = "Update the NVIDIA driver."
_LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 24, 1 << 57


def units_of(handles: Sequence[Any], adapters: Sequence[Adapter], blocks: Region, state: Region) -> list[Unit]:
    """One for each node. An address stands for its whole block, or outside those for its whole allocation."""
    units = []
    for index, node in enumerate(handles):
        kind, name, parameters = nodes.kind_of(node), nodes.name_of(node), _parameters(node)
        if kind == "kernel":
            found = next(filter(None, (each._footprint(name, parameters) for each in adapters)), ([], []))
        else:
            # A copy or a fill has its destination last.
            found = [each[0] for each in parameters[:-1]], [each[0] for each in parameters[-1:]]
        reads, writes = ([span for word in words if (span := _around(word, blocks))] for words in found)
        # Memory that is no array's could not be backed up.
        is_known = all(blocks.around(word) or state.around(word) or not _around(word, blocks) for word in found[1])
        units.append(Unit(name, range(index, index + 1), reads, writes, understood=bool(writes) and is_known))
    return units


def _parameters(node: Any) -> list[Sequence[int]]:
    found = parameters_of(node)
    if not isinstance(found, Kernel):
        return [[word] for word in found.words] if found else []
    ends = itertools.accumulate(found.lengths)
    return [found.words[end - size : end] for end, size in zip(ends, found.lengths, strict=True)]


def _around(word: int, blocks: Region) -> Span | None:
    return (blocks.around(word) or memory.allocation_around(word)) if _could_be_address(word) else None


def _could_be_address(word: int) -> bool:
    return _LOWEST_ADDRESS <= word < _HIGHEST_ADDRESS


def check_host_copies(handles: Iterable[Any]) -> None:
    if any(nodes.kind_of(node) == "memcpy" and nodes.copies_with_host(node) for node in handles):
        raise refuse("host_array", "it copies between the host and the device")


def check(handles: Sequence[Any], known: Region, types: tuple[type, ...], layout_of: Callable[[Any], Any]) -> None:
    """Refuses nodes that involve the host, or that use an array outside the `known` memory."""
    check_host_copies(handles)
    strangers: set[int] = set()
    for node in handles:
        kind = nodes.kind_of(node)
        if kind not in _KINDS:
            raise refuse("foreign_code", f"its graph has a {kind} node, which cannot be replayed safely")
        if kind == "kernel" and (fault := about.parameter_info_fault()):
            raise refuse("version", f"the arrays of its kernels cannot be checked: {fault}", _UPDATE_DRIVER)
        # Further into a struct, a field that was never set can hold some earlier array's address.
        words = [each[0] for each in _parameters(node) if each]
        strangers.update(word for word in words if _could_be_address(word) and not known.touches(word - 1, word + 1))
    if any(map(memory.is_pinned, strangers)):
        raise refuse("host_array", "it gives a kernel pinned host memory, which a replay could find changed or freed")
    # Libraries keep tables, and users raw buffers, that are no arrays and that no call replaces.
    addresses = Region((word, word + 1) for word in strangers if memory.allocation_around(word))
    for array in gc.get_objects() if addresses else ():
        layout: Layout | None = layout_of(array) if issubclass(type(array), types) else None
        if layout is not None and addresses.touches(*span_of(layout)):
            message = f"it uses an array of shape {layout.shape} that is kept where no guard can see it"
            raise refuse("unreachable_tensor", message)
