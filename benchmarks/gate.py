"""The Triton kernel of the mixed benchmark."""

import torch
import triton
import triton.language as tl


@triton.jit
def _gate(out, hidden, x, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.sigmoid(tl.load(hidden + at, at < count)) * tl.load(x + at, at < count), at < count)


def gate(hidden, x):
    out = torch.empty_like(x)
    _gate[(triton.cdiv(x.numel(), 1024),)](out, hidden, x, x.numel(), BLOCK=1024)
    return out
