"""Chameleon's decorator, in all its spellings."""

import threading

import pytest
import torch
from helpers import counts
from helpers.pytorch import network

import graphreplay as gr
from graphreplay.compat import CUDAGraphWrapper, cudagraph_wrap

pytestmark = pytest.mark.usefixtures("backend_in_environment")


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
    assert counts(fast) == (1, 1, 1)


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


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_other_threads_may_allocate_during_its_capture(device, rand):
    """In CUDA's global capture mode the allocation would fail, and so would the capture."""
    driver = pytest.importorskip("cuda.bindings.driver")
    xs, outcomes = [rand() for _ in range(4)], []
    torch.cuda.synchronize()  # which makes a context current
    context, capturing, done = driver.cuCtxGetCurrent()[1], threading.Lock(), threading.Lock()
    capturing.acquire(), done.acquire()

    def allocate():
        with capturing:
            try:
                driver.cuCtxSetCurrent(context)
                outcomes.append(driver.cuMemAlloc(1024))
            finally:
                done.release()

    def body(x, go=capturing.release, wait=done.__enter__):
        if torch.cuda.is_current_stream_capturing():
            go(), wait()
        return x + 1

    threading.Thread(target=allocate, daemon=True).start()
    fast = cudagraph_wrap(body, warmup_iter=2)
    assert all(torch.equal(fast(x), x + 1) for x in xs) and counts(fast) == (1, 2, 2)
    ((status, address),) = outcomes
    assert status == driver.CUresult.CUDA_SUCCESS
    driver.cuMemFree(address)
