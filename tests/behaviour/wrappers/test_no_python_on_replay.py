"""A replay runs none of the function's Python, in rehearsal as on a GPU, and so goes stale in the same places."""

import sys

import torch
from helpers import CALLS, assert_same, counts
from helpers.pytorch import network


def codes_run_by(call):
    codes, earlier = set(), sys.getprofile()
    sys.setprofile(lambda frame, event, argument: codes.add(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(earlier)
    return codes


def test_neither_the_body_nor_its_helpers_run(pair, device, rand):
    model = network(device)

    def helper(x):
        return model(x)

    def body(x):
        return helper(x) + 1

    both, x = pair(body), rand()
    codes = {body.__code__, helper.__code__, torch.nn.Linear.forward.__code__}
    both.replays()
    assert codes <= codes_run_by(lambda: body(x))
    assert not codes & codes_run_by(lambda: both.fast(x))


def test_the_body_is_told_when_it_is_being_captured(graphed, rand):
    fast = graphed(lambda x: x + torch.cuda.is_current_stream_capturing())
    for call in range(CALLS):
        x = rand()
        assert_same(fast(x), x + (call >= 2))
    assert counts(fast) == (1, CALLS - 2, 2)
    assert not torch.cuda.is_current_stream_capturing()
