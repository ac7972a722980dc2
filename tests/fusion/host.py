"""Running generated kernels on the CPU, compiled by g++ from the source that NVRTC gets."""

import ctypes
import functools
import random
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from graphreplay.passes.fusion import prelude

# In the place of the part for CUDA. One thread does a block's work, so a barrier has nothing to wait for.
HOST = """
#include <math.h>
#include <string.h>
extern "C" { unsigned block_index; int has_failed, has_strayed; }
#define KERNEL extern "C" void
#define INLINE inline
#define OUTLINE
#define SHARED
#define BLOCK block_index
#define BARRIER
#define UNROLL
#define EACH(name, count) for (I name = 0; name < count; name++)
#define REQUIRE(test) if (!(test)) has_failed = 1
inline void await_earlier_kernels() {}
inline float from_half(unsigned short h) { _Float16 f; memcpy(&f, &h, 2); return f; }
inline unsigned short to_half(float x) { _Float16 f = x; unsigned short h; memcpy(&h, &f, 2); return h; }
// In the place of each pointer. It comes with the end of its buffer, in a table.
template <class T> struct Checked {
  void* entry;
  T& operator[](unsigned long long index) {
    T** bounds = (T**)entry;
    size_t start = (size_t)bounds[0], end = (size_t)bounds[1];
    if (index >= (end - start) / sizeof(T) || start % alignof(T)) {
      static T nowhere;
      has_strayed = 1;
      return nowhere;
    }
    return bounds[0][index];
  }
};
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
"""
_OPTIONS = ["-std=c++17", "-w", "-shared", "-fPIC", "-ffp-contract=off", "-ftrapv"]
_POINTER = re.compile(r"\(\(([\w<>, ]+)\*\)(p\d+)\)")
_order = random.Random(0)


@functools.cache
def _library(codes):
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    kernels = (f"namespace k{n} {{\n{code.replace(' fused(', f' fused{n}(')}}}\n" for n, code in enumerate(codes))
    with tempfile.TemporaryDirectory() as folder:
        path, source = (
            Path(folder, "kernels.so"),
            HOST + prelude.COMMON + _POINTER.sub(r"Checked<\1>{\2}", "".join(kernels)),
        )
        subprocess.run(["g++", *_OPTIONS, "-xc++", "-", "-o", path], input=source.encode(), check=True)
        return ctypes.CDLL(str(path))


def launcher(groups):
    """A function that runs one of these groups, given the storage of each buffer. Its blocks run in a random order."""
    codes = tuple(dict.fromkeys(kernel.code for group in groups for kernel in group.kernels))

    def launch(group, storage_of):
        library = _library(codes)
        names = "block_index", "has_failed", "has_strayed"
        block, has_failed, has_strayed = (ctypes.c_uint.in_dll(library, name) for name in names)
        has_failed.value = has_strayed.value = 0
        for code, blocks, arguments in group.kernels:
            values = [_bounds(storage_of(buffer), n) if buffer else ctypes.c_uint64(n) for buffer, n in arguments]
            for block.value in _order.sample(range(blocks), blocks):
                getattr(library, f"fused{codes.index(code)}")(*values)
            assert not has_strayed.value, f"an access is outside its buffer, or not aligned, in\n{code}"
        if has_failed.value:
            raise IndexError("a fused kernel met an index out of range")

    return launch


def _bounds(storage, offset):
    return (ctypes.c_uint64 * 2)(storage.data_ptr() + offset, storage.data_ptr() + storage.nbytes())
