"""The trial of a group, on the CPU and with arithmetic that is exact there."""

import pytest
import torch
import torch.nn.functional as F

from fusion import host
from fusion.running import Compiled
from graphreplay.frameworks.torch.fusion.lowering import lower
from graphreplay.frameworks.torch.fusion.pointwise import Formula
from graphreplay.frameworks.torch.fusion.rules import RULES
from graphreplay.frameworks.torch.fusion.trial import GroupTrial, probes_of
from graphreplay.passes.fusion.grouping import template_of


def passes(function, *tensors):
    (group,) = Compiled(function, *tensors).groups
    launch, state = host.launcher([group.template]), torch.get_rng_state()
    trial = GroupTrial(group.template, torch.device("cpu"))
    fault = trial.fault(lambda storages: launch(group.template, storages.__getitem__))
    assert torch.equal(state, torch.get_rng_state())
    return fault is None


def cached(cache, position, x, table):
    cache[1].index_copy_(0, position + torch.ones_like(position), F.embedding(position, table) * x)
    return [x > 0]


def operands():
    return torch.zeros(2, 8, 4, dtype=torch.int32), torch.tensor([3]), torch.zeros(1, 4).int(), torch.zeros(9, 4).int()


def test_right_kernels_pass():
    assert passes(cached, *operands())


@pytest.mark.parametrize("formula", ["times({self}, {self})", "{self} > 1000 ? 0 : times({self}, {other})"])
def test_wrong_ones_fail_though_the_real_operands_are_zero(monkeypatch, formula):
    monkeypatch.setitem(RULES, "mul", Formula(None, formula))
    assert not passes(lambda x, y: [(x * y).flip(0)], *operands()[2:3], torch.zeros(4).int())


def test_a_group_for_which_no_valid_index_is_found_fails():
    assert not passes(lambda rows, x: [x[rows - 1000]], torch.tensor([1001]), torch.zeros(4))


@pytest.mark.parametrize("is_right", [True, False])
def test_a_last_bit_that_the_group_rounds_away_shows_in_the_op_alone(monkeypatch, is_right):
    if not is_right:
        monkeypatch.setitem(RULES, "mul", Formula("{self} * {other} * M(1.0000001)"))
    x = torch.randn(4)
    assert passes(lambda x: [x * 3 > 0], x)
    (group,) = Compiled(lambda x: [x * 3 > 0], x).groups
    probe = template_of([*probes_of(group.template).values()][:1], lower)
    launch = host.launcher([probe])
    fault = GroupTrial(probe, x.device).fault(lambda storages: launch(probe, storages.__getitem__))
    assert fault == (None if is_right else "its bits differed in a trial")
