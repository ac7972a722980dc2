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


WRITERS = {
    "a product": lambda x: x.half() @ x.half().T,
    "a convolution": lambda x: torch.conv2d(x.half().view(1, 16, 16, 16), x[:36].half().view(16, 16, 3, 3)),
    "atomic sums": lambda x: torch.zeros(8, device="cuda").index_add(0, (x[0] > 0).long(), x[1].round()),
    "a histogram": lambda x: x.histc(8, -2, 2),
    "a sort": lambda x: x.sort().indices,
    "a reduction": lambda x: x.repeat(64, 64).sum(0),
    "a copy": lambda x: x[1],
    "many": lambda x: torch.stack([x.sin(), x.cos()]),
    "a large result": lambda x: x.repeat(8, 8),
}


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_results_that_are_read_stay_as_they_were(write, optimize):
    def act(array):
        result = write(torch.as_tensor(array, device="cuda"))
        return result.cpu().numpy(), (result * 2).cpu()

    fast = gr.graphed(act, strict=True, optimize=optimize)
    arrays = [np.random.randn(64, 64).astype(np.float32) for _ in range(16)]
    for array, got in zip(arrays, list(map(fast, arrays)), strict=True):
        torch.testing.assert_close(got, act(array), rtol=0, atol=0)
        assert got[0].flags.writeable and not got[1].is_pinned()
    assert counts(fast)[1] >= 4


def test_an_array_and_a_tensor_that_are_both_returned_share_their_memory():
    def act(array):
        given = torch.from_numpy(array)
        result = (given.cuda() * 2).cpu()
        return given, result, result.numpy()

    fast = gr.graphed(act, strict=True)
    for value in range(16):
        given, tensor, array = fast(argument := np.full(3, value, np.float32))
        array += 1
        argument -= 1
        assert tensor.tolist() == [2 * value + 1] * 3 and given.tolist() == [value - 1] * 3
    assert counts(fast)[1] >= 4


@pytest.mark.parametrize(
    "layout", [np.asarray, np.transpose, lambda x: x[::2], lambda x: x[0, :1], lambda x: x[0, 0, ...]]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.bool_])
def test_arrays_of_any_layout_arrive(layout, dtype):
    def act(array):
        return (torch.tensor(array, dtype=torch.float32).cuda() + torch.as_tensor(array, device="cuda")).cpu().numpy()

    fast = gr.graphed(act, strict=True)
    for _ in range(16):
        array = layout(np.random.randint(0, 3, (4, 4)).astype(dtype))
        np.testing.assert_array_equal(fast(array), act(array), strict=True)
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


@pytest.mark.parametrize("inside", [False, True])
def test_host_results_are_made_in_the_calls_own_inference_mode(inside):
    def act(array):
        with torch.inference_mode(inside):
            y = (given := torch.tensor(array)).cuda() * 2
            return y.cpu(), y.cpu().add_(1) * 2, y.to("cpu", torch.float64), given + 1, y.cpu().numpy()

    fast = gr.graphed(act, strict=True)
    with torch.inference_mode(not inside):
        for _ in range(16):
            got, want = fast(array := np.random.randn(4).astype(np.float32)), act(array)
            torch.testing.assert_close(got, want)
            assert [each.is_inference() for each in got[:-1]] == [inside] * 4
    assert counts(fast)[1] >= 4
