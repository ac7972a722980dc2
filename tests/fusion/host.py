"""Running generated kernels on the CPU, compiled by g++ from the source that NVRTC gets."""

import ctypes
import functools
import itertools
import random
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from graphreplay.passes.fusion import prelude
from graphreplay.tuning import TUNING

# In the place of the part for CUDA. Where threads exchange values, each is a coroutine. Elsewhere one does all.
HOST = """
#include <functional>
#include <math.h>
#include <string.h>
#include <ucontext.h>
extern "C" { unsigned block_index; int has_failed, has_strayed; }
int thread_index, thread_count = 1, finished, steps, arrivals[9];
ucontext_t scheduler, threads[256];
std::function<void()> work;
void give_way() { swapcontext(threads + thread_index, &scheduler); }
void on_each_thread(std::function<void()> kernel) {
  static char stacks[256][1 << 16];
  work = kernel, thread_count = 256, finished = 0;
  for (int i = 0; i < 256; i++) {
    getcontext(threads + i);
    threads[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
    makecontext(threads + i, [] { work(); for (finished++;;) give_way(); }, 0);
  }
  // A warp runs as far ahead as it can, which shows a missing barrier.
  for (int turn = block_index; finished < 256; turn += block_index % 2 ? 7 : 1) {
    for (int before = -1; before != steps;) {
      before = steps;
      for (int lane = 0; lane < 32; lane++) swapcontext(&scheduler, threads + (thread_index = turn % 8 * 32 + lane));
    }
  }
  thread_index = 0, thread_count = 1;
}
void meet(int group, int size) {
  steps++;
  for (int end = (arrivals[group]++ / size + 1) * size; arrivals[group] < end;) give_way();
}
template <class T> T* from_each_lane(T own) {
  static T values[256];
  meet(thread_index / 32, 32), values[thread_index] = own, meet(thread_index / 32, 32);
  return values + thread_index / 32 * 32;
}
unsigned shuffled(unsigned word, int distance) { return from_each_lane(word)[thread_index % 32 ^ distance]; }
bool any_in_warp(bool test) { return memchr(from_each_lane(test), 1, 32); }
template <bool IS_HALF> void mma(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned* b) {
  struct Fragments { unsigned a[4], b[2]; };
  auto value = [](unsigned pair, int k) {
    unsigned bits = pair >> k % 2 * 16 << 16;
    return IS_HALF ? float(*((_Float16*)&bits + 1)) : *(float*)&bits;
  };
  Fragments* all = from_each_lane(Fragments{{a0, a1, a2, a3}, {b[0], b[1]}});
  for (int i = 0; i < 4; i++) for (int k = 0; k < 16; k++) {
    int row = thread_index % 32 / 4, column = thread_index % 4 * 2 + i % 2, member = k % 8 / 2;
    c[i] += value(all[4 * row + member].a[i / 2 + k / 8 * 2], k) * value(all[4 * column + member].b[k / 8], k);
  }
}
template <long long SIZE, long long BLOCKS> void prefetch(void* entry, long long) {
  has_strayed |= ((char**)entry)[1] - ((char**)entry)[0] < SIZE || ((size_t*)entry)[0] % 16;
}
#define KERNEL void
#define TILE_KERNEL void
#define THREAD thread_index
#define INLINE inline
#define OUTLINE
#define SHARED
#define BLOCK block_index
#define BARRIER if (thread_count > 1) meet(8, 256)
#define UNROLL
#define EACH(name, count) for (I name = THREAD; name < count; name += thread_count)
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


def _with_entry(number, code):
    parameters = re.search(r"KERNEL fused\((.*)\)", code)[1]
    call = f"fused({re.sub(r'(void.|uint64) ', '', parameters)});"
    if re.search("Product<|Attention<|reduce_rows<", code):
        call = f"on_each_thread([&] {{ {call} }});"
    return f'namespace k{number} {{\n{code}extern "C" void fused{number}({parameters}) {{ {call} }}\n}}\n'


@functools.cache
def _library(codes, has_mma):
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    kernels = _POINTER.sub(r"Checked<\1>{\2}", "".join(itertools.starmap(_with_entry, enumerate(codes))))
    source = f"#define HAS_MMA {has_mma:d}{HOST}{prelude.COMMON}{kernels}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        subprocess.run(["g++", *_OPTIONS, "-xc++", "-", "-o", path], input=source.encode(), check=True)
        return ctypes.CDLL(str(path))


def launcher(groups):
    """A function that runs one of these groups, given the storage of each buffer. Its blocks run in a random order."""
    codes = tuple(dict.fromkeys(kernel.code for group in groups for kernel in group.kernels))

    def launch(group, storage_of):
        library = _library(codes, TUNING.newest_architecture >= 80)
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
