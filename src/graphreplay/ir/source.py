"""Where in the user's code an instruction came from."""

import dis
import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from graphreplay.reasons import GENERATED, Origin, is_plumbing, origin_of_file

_FRAMEWORKS = tuple(f"-packages{os.sep}{name}{os.sep}" for name in ("torch", "triton", "cupy", "numba", "numba_cuda"))
_TRUTH_TESTS = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")

CallSite = tuple[CodeType, int]  # with the offset of an instruction


class Source(NamedTuple):
    """The user's line, and the innermost one of a library, such as a model's, that it called. Either may be empty."""

    file: str = ""
    line: int = 0
    inside: str = ""


class Original(NamedTuple):
    """The last constant of code that a capture runs in the place of this code."""

    code: CodeType


def original_of(code: CodeType) -> CodeType:
    last = code.co_consts[-1] if code.co_consts else None
    return last.code if type(last) is Original else code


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


def site_here() -> CallSite:
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        origin_of_file(file := frame.f_code.co_filename) is Origin.OURS or is_plumbing(file)
    ):
        frame = frame.f_back
    return original_of(frame.f_code), frame.f_lasti


def tests_truth(site: CallSite) -> bool:
    """Then the code learns only whether the value is zero."""
    code, offset = site
    return dis.opname[code.co_code[offset]].startswith(_TRUTH_TESTS)
