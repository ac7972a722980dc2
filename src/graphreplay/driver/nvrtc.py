"""Compiling CUDA C++ at run time. This needs no GPU, and no toolkit: PyTorch's wheels bring the library."""

import _thread
import contextlib
import functools
import os
import queue
from collections.abc import Collection
from typing import Any

from graphreplay.errors import GraphError

# Contracting a product and a sum into one instruction would change their rounding.
_OPTIONS = (b"--std=c++17", b"--fmad=false", b"--disable-warnings")
_MOST_THREADS = 12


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


def compile_ahead(sources: Collection[str], architecture: int) -> None:
    """Side by side, so that `compile_to_cubin` then returns at once. It is left to that to raise."""
    waiting, finished = list(sources), queue.SimpleQueue[None]()

    def work() -> None:
        try:
            with contextlib.suppress(IndexError):
                while source := waiting.pop():
                    with contextlib.suppress(CompileError):
                        compile_to_cubin(source, architecture)
        finally:
            finished.put(None)

    helpers = 0
    # Started from autograd's thread, a `threading.Thread` would register that thread, which the program then sees.
    with contextlib.suppress(RuntimeError):
        _call("nvrtcVersion")  # loads the library
        while helpers < min(len(sources), os.cpu_count() or 1, _MOST_THREADS):
            _thread.start_new_thread(work, ())
            helpers += 1
    for _ in range(helpers):
        finished.get()


def _text_of(program: Any, what: str) -> bytes:
    text = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, text)
    return bytes(text)
