"""One behavioural suite, run on both backends: a test that takes `device` or `graphed` runs on each."""

import contextlib
import functools

import pytest
import torch
from helpers import Twins, expect_fallbacks, later_torch
from helpers.generators import seed_host_inputs
from helpers.pytorch import inputs, randn

import graphreplay as gr
from graphreplay.driver import nodes
from graphreplay.tuning import TUNING, UNTIMED

BACKENDS = {"cpu": "rehearsal", "cuda": "cuda"}


def pytest_addoption(parser):
    help_text = "on PyTorch 2.11 with a GPU, take the branches of this later release and imitate how it captures"
    parser.addoption("--as-torch", choices=later_torch.RELEASES, help=help_text)
    parser.addoption(
        "--recapture", action="store_true", help="on a GPU, launch the interpreter's graph of each program"
    )


@pytest.fixture(autouse=True)
def _as_later_torch(request, monkeypatch):
    if (release := request.config.getoption("--as-torch")) and request.node.get_closest_marker("gpu"):
        if request.node.get_closest_marker("shares_generators"):
            pytest.skip("2.11 cannot imitate a generator that has a state for each capture")
        later_torch.imitate(monkeypatch, release)


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.delenv("GRAPHREPLAY_BACKEND", raising=False)
    inputs.manual_seed(1)
    seed_host_inputs(1)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test that is marked `falls_back` must do so. In any other, a FallbackWarning is an error."""
    marker = pyfuncitem.get_closest_marker("falls_back")
    with expect_fallbacks(*marker.args, **marker.kwargs) if marker else contextlib.nullcontext():
        return (yield)


def pytest_collection_modifyitems(items):
    if not (torch.cuda.is_available() and gr.is_supported()):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
    elif fault := nodes.edge_data_fault():
        for item in items:
            if item.get_closest_marker("rewires"):
                item.add_marker(pytest.mark.skip(reason=fault))


@pytest.fixture(autouse=True)
def _timing_decides_nothing(request, monkeypatch):
    """On the GPU, every pass that is proved stays, and so does every graph."""
    if request.node.get_closest_marker("gpu"):
        for name, value in UNTIMED.items():
            monkeypatch.setattr(TUNING, name, value)
        monkeypatch.setattr(TUNING, "always_recapture", request.config.getoption("--recapture"))


@pytest.fixture
def unfused(monkeypatch):
    """For tests of other passes, whose small functions would become one kernel."""
    monkeypatch.setattr(TUNING, "passes", TUNING.passes - {"fusion"})


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=BACKENDS.get)
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def backend(device):
    return BACKENDS[device]


@pytest.fixture
def graphed(backend):
    """`graphreplay.graphed` on the backend that goes with `device`."""
    return functools.partial(gr.graphed, backend=backend)


@pytest.fixture
def rand(device):
    """`rand(*shape)`: a tensor of new values, (3, 4) by default."""
    return functools.partial(randn, device)


@pytest.fixture
def twins(backend, device, rand):
    """`twins(build, **options)`: an eager and a graphed copy of a program with state, called with `rand()`."""
    return functools.partial(Twins, make=lambda: (rand(),), device=device, tolerance=None, backend=backend)


@pytest.fixture
def pair(twins):
    """`pair(function, **options)`: the same for a function without state."""
    return lambda function, **options: twins(lambda: (function, None), **options)
