"""Compiling CUDA C++ at run time. This needs no GPU, and no toolkit: PyTorch's wheels bring the library."""

import functools
from typing import Any

from graphreplay.errors import GraphError

# Contracting a product and a sum into one instruction would change their rounding.
_OPTIONS = (b"--std=c++17", b"--fmad=false", b"--disable-warnings")


class CompileError(GraphError):
    """NVRTC is missing, or refused."""


def _call(name: str, *args: Any) -> Any:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, name)(*args)
    except (ImportError, RuntimeError, OSError) as error:
        raise CompileError(f"NVRTC cannot be loaded ({str(error).splitlines()[0]})") from None
    if status:
        raise CompileError(f"NVRTC gave {status.name}")
    return results[0] if results else None


@functools.lru_cache(1024)
def compile_to_cubin(source: str, architecture: int) -> bytes:
    """For an architecture such as 90. Other threads can run meanwhile."""
    program = _call("nvrtcCreateProgram", source.encode(), b"fused.cu", 0, [], [])
    try:
        options = [*_OPTIONS, b"--gpu-architecture=sm_%d" % architecture]
        try:
            _call("nvrtcCompileProgram", program, len(options), options)
        except CompileError as error:
            log = _text_of(program, "ProgramLog").decode(errors="replace").strip("\0\n ")
            raise CompileError(f"{error}: {log.partition(chr(10))[0]}") from None
        return _text_of(program, "CUBIN")
    finally:
        _call("nvrtcDestroyProgram", program)


def _text_of(program: Any, what: str) -> bytes:
    text = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, text)
    return bytes(text)
