"""TorchScript and torch.fx, around a graphed module and inside one."""

import pytest
import torch
from helpers import CALLS, assert_replays, kinds
from helpers.pytorch import needs_torchscript
from torch import nn


@needs_torchscript
def test_an_attribute_of_a_scripted_module(twins, device):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = 2.0

        def forward(self, x):
            return x * self.gain

    def build():
        module = torch.jit.script(Scaled())
        return lambda x: module(x), module

    twins(build).follows(lambda module: setattr(module, "gain", 5.0))


CONVERTERS = {"fx": torch.fx.symbolic_trace} | ({"script": torch.jit.script} if hasattr(torch.jit, "script") else {})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
@pytest.mark.parametrize("nested", [False, True], ids=["root", "child"])
@pytest.mark.parametrize("how", ["module", "forward", "class"])
def test_scripting_and_symbolic_tracing(graphed, device, rand, convert, nested, how):
    class Layer(nn.Linear):
        @graphed
        def forward(self, x):
            return torch.addmm(self.bias, x, self.weight.t())

    layer = (Layer if how == "class" else nn.Linear)(4, 4).to(device).requires_grad_(False)
    if how == "module":
        layer = graphed(layer)
    elif how == "forward":
        layer.forward = graphed(layer.forward)
    model = nn.Sequential(layer, nn.Tanh()) if nested else layer
    assert_replays(model, convert(model), rand, layer)
    converted = [convert(model) for _ in range(CALLS)][-1]
    layer.weight.neg_()
    assert_replays(model, converted, rand, layer)
    assert kinds(layer) == []


def test_fx_sees_a_graphed_child_as_it_sees_the_plain_one(graphed):
    codes = [torch.fx.symbolic_trace(nn.Sequential(wrap(nn.Linear(4, 4)))).code for wrap in (graphed, lambda m: m)]
    assert codes[0] == codes[1]
