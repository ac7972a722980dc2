"""A replay's copies between the host and the GPU."""

import contextlib
import math

import numpy as np
import pytest
import torch
from helpers import CALLS, counts

import graphreplay as gr

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(0, 3),
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "gaps": lambda x: x[:, ::2],
    "offset": lambda x: x[1:],
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "scalar": lambda x: x[1, 2, 3, 4],
    "empty": lambda x: x[:0],
    "conjugate": lambda x: x.conj(),
}


def keep_busy():
    busy = torch.ones(2048, 2048, device="cuda")
    busy @ busy


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_round_trip_keeps_the_values_and_the_layout(layout, dtype):
    def trip(x, y):
        there = layout(x).to("cuda")
        return (there * there).cpu(), layout(y * y).cpu(), (y * y).sum().item() if dtype.is_floating_point else None

    fast, results = gr.graphed(trip, strict=True), []
    for _ in range(CALLS):
        values = torch.randint(-3, 4, (2, 2, 3, 4, 5))
        x, y = values * (1 + 2j) if dtype.is_complex else values.to(dtype)
        results.append((fast(x.clone(), y.cuda()), trip(x, y.cuda())))
    for got, want in results:
        torch.testing.assert_close(got, want, check_stride=bool(want[0].numel()))
    assert counts(fast)[1] >= 2


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_call_that_reads_has_finished_with_its_pinned_argument(has_own_stream, non_blocking):
    batch, results = torch.zeros(1 << 16).pin_memory(), []
    fast = gr.graphed(lambda x: (x.to("cuda", non_blocking=non_blocking) * 2).cpu(), strict=True)
    with torch.cuda.stream(torch.cuda.Stream()) if has_own_stream else contextlib.nullcontext():
        for value in range(12):
            batch.fill_(value)
            keep_busy()
            results.append(fast(batch).unique().tolist())
            batch.fill_(math.nan)
    assert results == [[2 * value] for value in range(12)] and counts(fast)[1] >= 8


@pytest.mark.parametrize("reads", [False, True])
def test_an_upload_follows_a_copy_that_is_still_filling_its_source(reads):
    batch = torch.zeros(1024).pin_memory()

    def double(array):
        doubled = torch.as_tensor(array, device="cuda") * 2
        return doubled.cpu() if reads else doubled

    fast, results = gr.graphed(double, strict=True), []
    for value in range(16):
        keep_busy()
        batch.copy_(torch.full((1024,), float(value), device="cuda"), non_blocking=True)
        results.append(fast(batch.numpy()).unique().tolist())
    assert results == [[2 * value] for value in range(16)] and counts(fast)[1] >= 4


def test_a_pageable_argument_may_be_overwritten_while_the_gpu_is_busy():
    fast, results = gr.graphed(lambda x: torch.as_tensor(x, device="cuda") * 2, strict=True), []
    for value in range(16):
        keep_busy()
        results.append(fast(array := np.full(1 << 18, value, np.float32)))
        array[:] = math.nan
    assert [each.unique().tolist() for each in results] == [[2 * value] for value in range(16)]
    assert counts(fast)[1] >= 4


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_sync_debug_mode_reports_a_read():
    fast = gr.graphed(lambda x: (x * 2).cpu(), strict=True)
    for _ in range(CALLS):
        fast(x := torch.randn(4, device="cuda"))
    assert counts(fast)[1]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
            fast(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


FAULT = """
import os, torch, graphreplay as gr

table = torch.arange(8.0, device="cuda")
fast = gr.graphed(lambda index: table[index.to("cuda")].sum().item(), strict=True)
assert [fast(torch.tensor([i])) for i in range(8)] == list(range(8)) and gr.report(fast).replays
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The kernel complains there.
try:
    fast(torch.tensor([100]))
except RuntimeError as error:
    print("done" if "device-side assert triggered" in str(error) else error, flush=True)
os._exit(0)
"""


def test_a_read_after_a_failed_kernel_raises_pytorchs_error(run_python):
    run_python("-c", FAULT)
