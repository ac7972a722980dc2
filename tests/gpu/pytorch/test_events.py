"""Events that a graphed function records."""

import pytest
import torch
from helpers import CALLS, assert_same, counts, falls_back
from helpers.pytorch import randn

import graphreplay as gr

pytestmark = pytest.mark.gpu


def timing_event():
    return torch.cuda.Event(enable_timing=True)


@pytest.mark.parametrize("where", ["around", "between"])
def test_each_replay_records_its_timing_events(where):
    before, start, end, after = (timing_event() for _ in range(4))

    def timed(x):
        y = x.cos() if where == "between" else x
        start.record()
        y = (y @ y).sin()
        end.record()
        return y * 2 if where == "between" else y

    fast = gr.graphed(timed, strict=True)
    for _ in range(CALLS):
        x = randn("cuda", 64, 64)
        want = timed(x)
        before.record()
        got = fast(x)
        after.record()
        after.synchronize()
        assert before.elapsed_time(start) >= 0 and start.elapsed_time(end) > 0 and end.elapsed_time(after) >= 0
        assert_same(got, want, tolerance=1e-4)
    assert counts(fast) == (1, CALLS - 2, 2)


def test_an_event_without_timing_falls_back():
    done = torch.cuda.Event()
    fast = gr.graphed(lambda x: (x * 2, done.record())[0])
    with falls_back(fast, "opaque_state", blamed=False):
        for _ in range(CALLS):
            assert_same(fast(x := randn("cuda")), x * 2)


def test_waiting_for_an_earlier_record_falls_back():
    ready = timing_event()
    fast = gr.graphed(lambda x: (ready.wait(), x * 2)[1])
    with falls_back(fast, "other_stream", blamed=False):
        for _ in range(CALLS):
            ready.record()
            assert_same(fast(x := randn("cuda")), x * 2)


@pytest.mark.filterwarnings("ignore::graphreplay.FallbackWarning")
def test_events_and_streams_that_come_and_go():
    """A weak reference to one of them would outlive it, on PyTorch 2.11, and crash the process."""
    latest = {}

    def timed(x, stream):
        start, end = latest["pair"] = [timing_event(), timing_event()]
        start.record(stream)
        y = (x @ x).sin()
        end.record(stream)
        return y

    fast = gr.graphed(timed)
    for number in range(60):
        x = randn("cuda", 64, 64)
        assert_same(fast(x, torch.cuda.current_stream() if number > 30 else None), (x @ x).sin())
        torch.cuda.synchronize()
        assert latest["pair"][0].elapsed_time(latest["pair"][1]) > 0
