"""One behavioural suite, run on both backends: a test that takes `device` or `graphed` runs on each."""

import functools

import pytest
import torch

import graphreplay as gr

BACKENDS = {"cpu": "rehearsal", "cuda": "cuda"}


def pytest_collection_modifyitems(items):
    if not (torch.cuda.is_available() and gr.is_supported()):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=BACKENDS.get)
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def graphed(device):
    """`graphreplay.graphed` on the backend that goes with `device`."""
    return functools.partial(gr.graphed, backend=BACKENDS[device])
