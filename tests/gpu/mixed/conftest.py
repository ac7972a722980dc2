import pytest
import torch


@pytest.fixture
def with_total(twins):
    """`with_total(step)`: twins of `step(total, x)`, each with a `total` of its own."""

    def make_twins(step):
        def build():
            total = torch.zeros(8, device="cuda")
            return lambda x: step(total, x), total

        return twins(build)

    return make_twins
