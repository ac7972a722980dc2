"""A graph as plain data, for reports: its nodes, their order, and the code that made them."""

import os
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

from graphreplay.reasons import GENERATED, Origin, origin_of_file

_FRAMEWORKS = tuple(f"-packages{os.sep}{name}{os.sep}" for name in ("torch", "triton", "cupy", "numba", "numba_cuda"))


class Source(NamedTuple):
    """The user's line, and the innermost one of a library, such as a model's, that it called. Either may be empty."""

    file: str = ""
    line: int = 0
    inside: str = ""


class Node(NamedTuple):
    op: str  # empty for a kernel that no op made
    kernel: str  # or the node's kind, such as "memcpy". Empty in rehearsal.
    source: Source
    after: tuple[int, ...]  # the positions of the earlier nodes that it waits for


Picture = tuple[Node, ...]


def source_here(skip: CodeType | None = None) -> Source:
    """The innermost frame of the code to `skip` is passed over."""
    frame: FrameType | None = sys._getframe(1)
    inside = ""
    while frame is not None:
        file = frame.f_code.co_filename
        origin = origin_of_file(file)
        if frame.f_code is skip:
            skip = None
        elif origin is Origin.USER and file != GENERATED:
            return Source(file, frame.f_lineno, inside)
        elif origin is Origin.LIBRARY and not inside and not any(part in file for part in _FRAMEWORKS):
            inside = f"{file.rpartition('-packages' + os.sep)[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return Source(inside=inside)


def joined(pieces: Iterable[Picture]) -> Picture:
    """The pieces of a cut graph, with a node for the host's turn between each two."""
    whole: list[Node] = []
    ends: tuple[int, ...] | None = None
    for piece in pieces:
        if ends is not None:
            whole.append(Node("stop for the host", "", Source(), ends))
        start = len(whole)
        stop = (start - 1,) if start else ()
        whole += [node._replace(after=tuple(start + each for each in node.after) or stop) for node in piece]
        awaited = {each for node in piece for each in node.after}
        ends = tuple(start + index for index in range(len(piece)) if index not in awaited) or stop
    return tuple(whole)
