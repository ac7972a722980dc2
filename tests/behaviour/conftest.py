import functools
import warnings

import helpers
import pytest
import torch

import graphreplay as gr


@pytest.fixture(autouse=True, scope="package")
def _one_cpu_thread():
    """The tensors are tiny, and on a busy machine PyTorch's workers only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _no_unexpected_fallbacks(request, monkeypatch):
    monkeypatch.delenv("GRAPHREPLAY_BACKEND", raising=False)
    helpers.inputs.manual_seed(1)
    with warnings.catch_warnings():
        if not request.node.get_closest_marker("filterwarnings"):
            warnings.simplefilter("error", gr.FallbackWarning)
        yield


@pytest.fixture
def rand(device):
    """`rand(*shape)`: a tensor of new values, (3, 4) by default."""
    return functools.partial(helpers.randn, device)


@pytest.fixture
def twins(graphed, device):
    """`twins(build, **options)`: a plain and a graphed copy of a program with state."""
    return functools.partial(helpers.Twins, graphed, device)


@pytest.fixture
def pair(twins):
    """`pair(function, **options)`: the same for a function without state."""
    return lambda function, **options: twins(lambda: (function, None), **options)
