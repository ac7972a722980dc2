"""An argument gets back only the elements that the call wrote."""

import pytest
import torch

from graphreplay.frameworks.torch import inputs

DTYPES = [torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.float64, torch.complex128]
VIEWS = {
    "whole": lambda t: t,
    "offset": lambda t: t[1:],
    "gaps": lambda t: t[::2, 1::3],
    "transposed": lambda t: t.T,
    "expanded": lambda t: t[:, None].expand(-1, 2, -1),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_partial_write_reaches_the_caller(pair, rand, dtype, view):
    def step(x, y):
        x[1][..., :2][(0,) * (x.dim() - 2)].copy_(y)
        return x.clone()

    pair(step, optimize=False).replays(lambda: (VIEWS[view]((rand(7, 301) * 3).to(dtype)), (rand(2) * 3).to(dtype)))


def test_a_write_of_minus_zero_reaches_the_caller(pair, device):
    twins = pair(lambda x: x[:1].neg_().sum(), optimize=False)
    _, (x,) = twins.replays(lambda: (torch.zeros(2, device=device),))
    assert x.signbit().tolist() == [True, False]


def test_a_write_by_someone_else_between_the_copies_stays(device):
    x = torch.zeros(2, 4, device=device)
    staged = inputs.Inputs([x], set(), x.device)
    staged.plan(set(staged.members), set(), staged.reached, staged.reached)
    staged.loader([0], None)([x], 0)
    staged.stand_ins[0][0], x[1] = 1, 2
    staged.storer([0], None)([x], 0)
    assert x.tolist() == [[1] * 4, [2] * 4]
