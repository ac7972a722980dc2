"""Chameleon's decorator, in all its spellings."""

import pytest
import torch
from helpers import counts, network

import graphreplay as gr
from graphreplay.compat import CUDAGraphWrapper, cudagraph_wrap


@pytest.fixture(autouse=True)
def _backend(_no_unexpected_fallbacks, device, monkeypatch):
    monkeypatch.setenv("GRAPHREPLAY_BACKEND", "cuda" if device == "cuda" else "rehearsal")


def wave(x, gain=1):
    return x.sin() * gain


@pytest.mark.parametrize(
    ("wrap", "plain_calls"),
    [
        (cudagraph_wrap, 1),
        (lambda fn: cudagraph_wrap(warmup_iter=3)(fn), 3),
        (lambda fn: cudagraph_wrap(fn, warmup_iter=0, debug_dump_path=None), 0),
        (lambda fn: CUDAGraphWrapper(fn, 2), 2),
    ],
)
def test_it_honours_new_arguments(rand, wrap, plain_calls):
    fast = wrap(wave)
    for gain in (1, 2):
        for _ in range(6):
            x = rand()
            assert torch.equal(fast(x, gain=gain), wave(x, gain))
    assert counts(fast) == (2, 12 - 2 * plain_calls, 2 * plain_calls)


def test_it_writes_dot(device, rand, tmp_path):
    model, path = network(device), tmp_path / "graph.dot"
    fast = cudagraph_wrap(model, debug_dump_path=str(path))
    fast(rand())
    assert not path.exists()
    x = rand()
    torch.testing.assert_close(fast(x), model(x))
    text = path.read_text()
    assert text.startswith("digraph") and "tanh" in text and "->" in text


def test_a_dump_that_fails_loses_no_call(rand, tmp_path, caplog):
    (tmp_path / "gone").mkdir()
    fast, x = cudagraph_wrap(wave, 0, tmp_path / "gone" / "graph.dot"), rand()
    (tmp_path / "gone").rmdir()
    assert torch.equal(fast(x), wave(x)) and counts(fast) == (1, 1, 0)
    assert "could not write" in caplog.text


@pytest.mark.parametrize("option", [{"warmup_iter": -1}, {"debug_dump_path": "/no/such/folder/graph.dot"}])
def test_a_bad_option_names_itself(option):
    with pytest.raises(gr.InputError, match=next(iter(option))):
        cudagraph_wrap(**option)


def test_other_threads_are_free_during_its_capture(device, rand, monkeypatch):
    if device != "cuda":
        pytest.skip("capture modes are CUDA's")
    from graphreplay.frameworks.torch.cuda import sessions

    modes, session = [], sessions.Session
    monkeypatch.setattr(sessions, "Session", lambda *args: modes.append(args[4]) or session(*args))
    fast = cudagraph_wrap(wave)
    fast(rand())
    fast(rand())
    assert modes == ["thread_local"]
