"""The line of the user's code that an instruction came from."""

import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from graphreplay.reasons import GENERATED, Origin, origin_of_file

_FRAMEWORKS = tuple(f"-packages{os.sep}{name}{os.sep}" for name in ("torch", "triton", "cupy", "numba", "numba_cuda"))


class Source(NamedTuple):
    """The user's line, and the innermost one of a library, such as a model's, that it called. Either may be empty."""

    file: str = ""
    line: int = 0
    inside: str = ""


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
