"""What only the behaviour tests need."""

from types import SimpleNamespace

import pytest
import torch
from helpers.sources import load


@pytest.fixture(autouse=True, scope="package")
def _one_cpu_thread():
    """The tensors are tiny, and on a busy machine PyTorch's workers only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def stateful(twins):
    """`stateful(step, make)`: twins of `step(state, x)`, each on its own namespace of `make()`."""

    def make_twins(step, make=dict, **options):
        def build():
            state = SimpleNamespace(**make())
            return lambda x: step(state, x), state

        return twins(build, **options)

    return make_twins


@pytest.fixture
def install(monkeypatch, tmp_path):
    """`install(text)`: a module under site-packages, where state is no less the user's."""
    return lambda text, name="application": load(monkeypatch, tmp_path / "site-packages", name, text)
