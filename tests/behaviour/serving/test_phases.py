"""A serving engine decides when graphed functions warm up, capture and replay."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from helpers import counts
from helpers.pytorch import network
from helpers.threads import on_a_thread
from torch import nn

import graphreplay as gr
from graphreplay.compat import CUDAGraphState


def wave(x):
    return x.sin() + x


def test_each_phase_does_only_its_part(pair):
    both = pair(wave)
    for name, calls, expected in [
        ("off", 3, (0, 0, 3)),
        ("warmup", 5, (0, 0, 8)),
        ("capture", 1, (1, 1, 8)),
        ("replay", 3, (1, 4, 8)),
        ("capture", 1, (1, 5, 8)),
        ("warmup", 1, (1, 5, 9)),
        ("off", 1, (1, 5, 10)),
    ]:
        with gr.phase(name):
            for _ in range(calls):
                both.call()
        assert counts(both.fast) == expected, name
    both.call()
    assert (counts(both.fast), both.report.reasons) == ((1, 6, 10), [])


def test_paddles_states_name_the_phases(pair):
    both = pair(wave)
    for state in CUDAGraphState:
        with gr.phase(state):
            both.call()
    assert counts(both.fast) == (1, 2, 2)


def test_capture_needs_no_warm_up_even_for_state_and_libraries(twins, device, rand):
    def build():
        state = SimpleNamespace(h=rand(), calls=torch.zeros((), device=device))
        model, conv = network(device), nn.Conv1d(3, 3, 1).to(device).requires_grad_(False)

        def step(x):
            state.h = conv(model(x) + state.h)
            return state.h + state.calls.add_(1)

        return step, state

    both = twins(build, tolerance=1e-3)
    with gr.phase("capture"):
        both.call()
    with gr.phase("replay"):
        for _ in range(3):
            both.call()
    assert counts(both.fast) == (1, 4, 0)


def test_replay_raises_when_no_graph_fits_and_says_why(graphed, rand):
    state = SimpleNamespace(gain=2)
    fast = graphed(lambda x: x.mul_(state.gain))
    with gr.phase("replay"), pytest.raises(gr.CaptureError, match="it has none"):
        fast(rand())
    with gr.phase("capture"):
        fast(rand())
    with gr.phase("replay"):
        with pytest.raises(gr.CaptureError, match=r"x shape went from \(3, 4\) to \(5,\)"):
            fast(rand(5))
        state.gain, x = 3, rand()
        before = x.clone()
        with pytest.raises(gr.CaptureError, match=r"state\.gain went from 2 to 3"):
            fast(x)
        assert torch.equal(x, before)
        state.gain = 2
        assert torch.equal(fast(x), 2 * before)
    assert counts(fast) == (1, 2, 0)


def test_a_capture_that_is_refused_runs_plainly_and_says_so(pair, rand):
    both = pair(lambda x: x * float(str(x.sum().item())))  # blamed
    with gr.phase("capture"):
        both.falls_back("host_read", calls=3)
    with gr.phase("replay"), pytest.raises(gr.CaptureError, match="reads a device value"):
        both.fast(rand())


@pytest.mark.parametrize("by_option", [False, True])
def test_each_key_has_its_own_graph_and_buffers(graphed, rand, by_option):
    # No guard sees into a key, so the test can tell the graphs apart only by their buffers.
    chosen = []
    fast = graphed(wave, outputs="borrowed", key=(lambda x: chosen[-1]) if by_option else None)
    given, addresses = [], {}
    for name in ("capture", "replay", "replay"):
        for key in (1, 2, (3, "wide")):
            chosen.append(key)
            x = rand()
            given.append((x, x.clone()))
            with gr.phase(name, key=None if by_option else key):
                result = fast(x)
            assert torch.equal(result, wave(x))
            assert addresses.setdefault(key, result.data_ptr()) == result.data_ptr()
    assert len(set(addresses.values())) == 3 and counts(fast) == (3, 9, 0)
    assert all(torch.equal(x, original) for x, original in given)
    chosen.append(4)
    with gr.phase("replay", key=None if by_option else 4), pytest.raises(gr.CaptureError, match="key="):
        fast(rand())


def test_phases_nest_and_end_with_their_block(pair):
    both = pair(wave)
    with gr.phase("capture", key="a"):
        with pytest.raises(KeyError), gr.phase("off"):
            both.call()
            raise KeyError
        both.call()
        with gr.phase("replay"):
            both.call()
            both.call()
    assert counts(both.fast) == (1, 3, 1)
    both.call()
    assert counts(both.fast) == (1, 3, 2)


def test_a_phase_belongs_to_its_thread(graphed, rand):
    fast, x, results = graphed(wave), rand(), []
    with gr.phase("replay"):
        on_a_thread(lambda: results.append(fast(x)))
    assert torch.equal(results[0], wave(x)) and counts(fast) == (0, 0, 1)


def test_each_asyncio_task_has_its_own_phase(graphed, rand):
    fast, off = graphed(wave), gr.phase("off")

    async def serve(block, delay):
        with block:
            for _ in range(delay):
                await asyncio.sleep(0)
            x = rand()
            assert torch.equal(fast(x), wave(x))

    async def main():
        await asyncio.gather(serve(gr.phase("capture"), 1), serve(off, 2), serve(off, 3))

    asyncio.run(main())
    assert counts(fast) == (1, 1, 2)
    fast(rand())
    assert counts(fast) == (1, 2, 2)


def test_replay_says_when_a_graph_was_evicted(graphed, rand):
    fast = graphed(wave, max_graphs=2)
    for key in range(3):
        with gr.phase("capture", key):
            fast(rand())
    with gr.phase("replay", 0), pytest.raises(gr.CaptureError, match="Raise max_graphs"):
        fast(rand())


def test_bad_phases_are_named():
    with pytest.raises(gr.InputError, match="phase must be one of"):
        gr.phase("record")
    with pytest.raises(gr.InputError, match="hashable"):
        gr.phase("replay", key=[])
