"""Importing this skips the test file where there is no Triton."""

import pytest

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")


@triton.jit
def add_into(total, x, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, at < count) + tl.load(x + at, at < count), at < count)


def add(total, x):
    add_into[(1,)](total, x, x.numel(), BLOCK=32)
    return total
