"""A node's parameters as 64-bit words that can be edited and handed back."""

import ctypes
from collections.abc import Callable
from typing import Any

from graphreplay.driver.api import DriverError, bindings, call, driver_version, version_text
from graphreplay.driver.nodes import kind_of
from graphreplay.memory_words import WORD, word_at

_BUFFER_POINTER, _BUFFER_SIZE = 1, 2  # the markers in a kernel's `extra` list
_MOST_PARAMETERS = 8192
_FIRST_WITH_PARAMETER_INFO = 12040


def parameter_info_fault() -> str | None:
    """Why a kernel's parameters cannot be read here."""
    if (version := driver_version()) < _FIRST_WITH_PARAMETER_INFO:
        found = version_text(version)
        return f"reading a kernel's parameters needs a driver for CUDA 12.4, and this one is for {found}"
    return None


class NodeParameters:
    """An own copy: the node's memory goes when its parameters are set."""

    words: memoryview
    _kind: str
    _struct: Any

    def __init__(self, node: Any) -> None:
        self._node = node

    def _refresh(self) -> None:
        """Carry the words over into the struct, where they are not part of it."""

    def apply_to_graph(self) -> None:
        self._refresh()
        call(f"cuGraph{self._kind}NodeSetParams", self._node, self._struct)


class KernelParameters(NodeParameters):
    _kind = "Kernel"
    lengths: list[int]  # of each parameter in words, or of all as one where the launch gave no table

    def __init__(self, node: Any) -> None:
        super().__init__(node)
        struct = self._struct = call("cuGraphKernelNodeGetParams", node)
        self.function = int(struct.func)
        if int(struct.kernelParams):
            table = int(struct.kernelParams)
            sizes = _parameter_sizes(struct.func)
            addresses = self._copy([(word_at(table + WORD * index), size) for index, size in enumerate(sizes)])
            self._table = (ctypes.c_uint64 * max(len(addresses), 1))(*addresses)
            struct.kernelParams, struct.extra = ctypes.addressof(self._table), 0
        elif int(struct.extra):
            entries, address = {}, int(struct.extra)
            while word_at(address):
                entries[word_at(address)] = word_at(address + WORD)
                address += 2 * WORD
            self._size = ctypes.c_size_t(word_at(entries[_BUFFER_SIZE]))
            (buffer,) = self._copy([(entries[_BUFFER_POINTER], self._size.value)])
            self._table = (ctypes.c_uint64 * 5)(_BUFFER_POINTER, buffer, _BUFFER_SIZE, ctypes.addressof(self._size), 0)
            struct.extra = ctypes.addressof(self._table)
        else:
            self._copy([])

    def _copy(self, sources: list[tuple[int, int]]) -> list[int]:
        """Each source starts on a word, so that a pointer in it is one of the words."""
        lengths = self.lengths = [-(-size // WORD) for _, size in sources]
        self._memory = (ctypes.c_uint64 * max(sum(lengths), 1))()
        self.words = memoryview(self._memory).cast("B").cast("Q")
        addresses, address = [], ctypes.addressof(self._memory)
        for (source, size), length in zip(sources, lengths, strict=True):
            ctypes.memmove(address, source, size)
            addresses.append(address)
            address += WORD * length
        return addresses

    def setter(self, executable: int) -> Callable[[], None]:
        """A function that gives the present words to an executable. Launches already queued keep theirs."""
        driver = bindings()
        set_parameters, handle = driver.cuGraphExecKernelNodeSetParams, driver.CUgraphExec(executable)

        def apply() -> None:
            (status,) = set_parameters(handle, self._node, self._struct)
            if status:
                raise DriverError("cuGraphExecKernelNodeSetParams", status)

        return apply


def _parameter_sizes(function: Any) -> list[int]:
    driver = bindings()
    sizes: list[int] = []
    for index in range(_MOST_PARAMETERS):
        status, _, size = driver.cuFuncGetParamInfo(function, index)
        if status == driver.CUresult.CUDA_ERROR_INVALID_VALUE and sizes:
            break
        if status:
            raise DriverError("cuFuncGetParamInfo", status)
        sizes.append(size)
    return sizes


class _CopyParameters(NodeParameters):
    """A copy or a fill, whose only addresses are fields of its struct."""

    def __init__(self, node: Any, kind: str, fields: tuple[str, ...]) -> None:
        super().__init__(node)
        self._kind, self._fields = kind, fields
        self._struct = call(f"cuGraph{kind}NodeGetParams", node)
        self.words = memoryview(bytearray(WORD * len(fields))).cast("Q")
        for index, name in enumerate(fields):
            self.words[index] = int(getattr(self._struct, name))

    def _refresh(self) -> None:
        for name, word in zip(self._fields, self.words, strict=True):
            setattr(self._struct, name, word)


def parameters_of(node: Any) -> NodeParameters | None:
    """None for a node whose addresses cannot be listed."""
    kind = kind_of(node)
    try:
        if kind == "kernel":
            return KernelParameters(node)
        if kind == "memcpy":
            return _CopyParameters(node, "Memcpy", ("srcDevice", "dstDevice"))
        if kind == "memset":
            return _CopyParameters(node, "Memset", ("dst",))
    except (RuntimeError, KeyError):
        # Drivers before CUDA 12.4 cannot describe a kernel's parameters.
        return None
    return None
