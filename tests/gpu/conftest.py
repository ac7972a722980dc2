"""The tests here take `graphed`, `twins`, `pair` and `rand` as others do, but run only on the GPU."""

import gc
import subprocess
import sys

import pytest
import torch

import graphreplay as gr


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture
def backend():
    return "auto"


@pytest.fixture
def assert_healthy():
    def check():
        assert not torch.cuda.is_current_stream_capturing() and gr.current_capture() is None
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert gc.isenabled()
        assert not torch.equal(torch.rand(8, device="cuda"), torch.rand(8, device="cuda"))
        x, graph = torch.zeros(4, device="cuda"), gr.Graph()
        with gr.capture(graph):
            y = x + 1 + 0 * torch.rand_like(x)
        x.fill_(2)
        graph.replay()
        assert y.tolist() == [3] * 4

    return check


@pytest.fixture
def run_python():
    """Runs an interpreter, which must print "done" and exit without a complaint."""

    def run(*arguments):
        done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stdout.strip(), done.stderr) == (0, "done", "")

    return run
