"""Running generated kernels on the CPU, compiled by g++ from the source that NVRTC gets."""

import ctypes
import functools
import random
import subprocess
import tempfile
from pathlib import Path

from graphreplay.passes.fusion import prelude

# In the place of the part for CUDA. One thread does a block's work, so a barrier has nothing to wait for.
HOST = """
#include <math.h>
#include <string.h>
extern "C" { unsigned block_index; int has_failed; }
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
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
"""
_OPTIONS = ["-std=c++17", "-w", "-shared", "-fPIC", "-ffp-contract=off"]
# A pack at an address that is not aligned stops a GPU, and so must fail here.
_CHECKS = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
_order = random.Random(0)


@functools.cache
def _library(codes):
    kernels = (f"namespace k{n} {{\n{code.replace(' fused(', f' fused{n}(')}}}\n" for n, code in enumerate(codes))
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, "kernels.so"), HOST + prelude.COMMON + "".join(kernels)
        subprocess.run(["g++", *_OPTIONS, *_CHECKS, "-xc++", "-", "-o", path], input=source.encode(), check=True)
        return ctypes.CDLL(str(path))


def launcher(groups):
    """A function that runs one of these groups, given the storage of each buffer. Its blocks run in a random order."""
    codes = tuple(dict.fromkeys(kernel.code for group in groups for kernel in group.kernels))

    def launch(group, storage_of):
        library = _library(codes)
        block, has_failed = ctypes.c_uint.in_dll(library, "block_index"), ctypes.c_int.in_dll(library, "has_failed")
        has_failed.value = 0
        for code, blocks, arguments in group.kernels:
            values = [ctypes.c_uint64(n + (storage_of(buffer).data_ptr() if buffer else 0)) for buffer, n in arguments]
            for block.value in _order.sample(range(blocks), blocks):
                getattr(library, f"fused{codes.index(code)}")(*values)
        if has_failed.value:
            raise IndexError("a fused kernel met an index out of range")

    return launch
