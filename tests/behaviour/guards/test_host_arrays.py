"""NumPy arrays that a function reads or writes."""

import numpy as np
import pytest
import torch


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize(
    "read",
    [lambda a, x: x * float(a[3]), lambda a, x: x * torch.from_numpy(a)[:4].to(x.device), lambda a, x: x * a.sum()],
    ids=["item", "from_numpy", "sum"],
)
def test_values_read_from_a_host_array(stateful, read, size):
    both = stateful(lambda s, x: read(s.array, x), lambda: {"array": np.ones(size, np.float32)})
    both.replays() if size == 4 else both.falls_back("host_array", blamed=False)
    both.change(lambda s: s.array.__setitem__(3, s.array[3] + 50))
    both.replays() if size == 4 else both.stays_eager()


def test_a_host_array_too_large_to_guard(stateful):
    def step(s, x):
        return x * float(s.array[3])  # blamed

    stateful(step, lambda: {"array": np.ones(100_000)}).falls_back("host_array")


def test_a_host_array_that_is_written(stateful):
    def step(s, x):
        s.array[0] += 1  # blamed
        return x + 1

    stateful(step, lambda: {"array": np.zeros(2)}).falls_back("host_array")


def test_a_host_array_as_an_argument(pair, rand):
    both, array = pair(lambda x, array: x * float(array[0])), np.ones(2)
    for array[0] in (2, 3):
        both.replays(lambda: (rand(), array))
