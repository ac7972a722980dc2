"""Arguments that differ only in the stride of a dimension of size 1."""

import itertools

import pytest
import torch
from helpers import assert_same, counts
from torch import nn


def windows(rand, widths):
    return (rand(1, width)[:, -4:] for width in widths)


def test_the_end_of_a_growing_row_takes_one_graph(graphed, device, rand):
    model = nn.Linear(4, 4).to(device).requires_grad_(False)
    fast = graphed(lambda x: (model(x), x[0, 1:]))
    for x in windows(rand, range(5, 25)):
        y, view = fast(x)
        assert_same(y, model(x))
        assert view.data_ptr() == x[0, 1:].data_ptr()
    assert counts(fast) == (1, 18, 2)


def test_a_write_reaches_only_the_window(graphed, rand):
    fast = graphed(lambda x: x.mul_(2).sum())
    for width in range(5, 15):
        row = rand(1, width)
        want = torch.cat([row[:, :-4], row[:, -4:] * 2], 1)
        fast(row[:, -4:])
        assert torch.equal(row, want)
    assert counts(fast) == (1, 8, 2)


SCRIPT = torch.jit.CompilationUnit("def scaled(x):\n    return x * x.stride(0)\n")
SEEING = {
    "view": lambda x: (x * 2, x[:, 1:]),
    "transpose": lambda x: (x * 2, x.t()),
    "empty view": lambda x: (x * 2, x[1:]),
    "TorchScript": lambda x: (x * 2, SCRIPT.scaled(x)),
    "copy": lambda x: (x * 2, x.clone()),
    "stride": lambda x: (x * 2, x * x.stride(0)),
    "stride of a view": lambda x: (x * 2, x * x[:, ::3].stride(0)),
}


@pytest.mark.parametrize("name", SEEING)
def test_a_call_that_can_see_the_stride_gets_a_graph_for_each(graphed, rand, name):
    fast = graphed(SEEING[name])
    for x in windows(rand, itertools.islice(itertools.cycle([5, 6, 9]), 24)):
        got, want = fast(x)[1], SEEING[name](x)[1]
        assert torch.equal(got, want) and got.stride() == want.stride()
    captures, replays, _ = counts(fast)
    assert captures == 3 and replays >= 15


@pytest.mark.falls_back("tensor_metadata")
def test_the_size_of_an_arguments_storage_is_not_frozen(graphed, rand):
    fast = graphed(lambda x: x * x.untyped_storage().nbytes())
    for x in windows(rand, range(5, 15)):
        assert torch.equal(fast(x), x * x.untyped_storage().nbytes())


def test_strides_that_choose_a_memory_format_stay_apart(graphed, device, rand):
    convolution = nn.Conv2d(1, 4, 3).to(device).requires_grad_(False)
    fast = graphed(convolution)
    for channel_stride in [36, 1] * 6:
        x = rand(2, 1, 6, 6).as_strided((2, 1, 6, 6), (36, channel_stride, 6, 1))
        assert_same(fast(x), convolution(x))
    assert counts(fast) == (2, 8, 4)
