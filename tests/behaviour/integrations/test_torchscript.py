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


def with_literals(x: torch.Tensor, count: int):
    scale = torch.sqrt(torch.tensor(x.size(-1), dtype=torch.float) * count)
    return x / scale + torch.tensor(2.0) + torch.where(x > 0, torch.tensor(count - 1).type_as(x), x)


def with_a_list(x: torch.Tensor, count: int):
    return x * torch.tensor([1, 2, count, 4]).to(x.device) + torch.tensor([1.0, 2.0, 3.0, 4.0]).to(x.device)


@needs_torchscript
@pytest.mark.parametrize("function", [with_literals, with_a_list])
@pytest.mark.parametrize("optimized", [False, True])
def test_literals_inside_a_scripted_function(pair, rand, function, optimized):
    scripted = torch.jit.script(function)
    with torch.jit.optimized_execution(optimized):
        both = pair(lambda x, count: scripted(x, count))
        for count in (3, 5):
            both.replays(lambda count=count: (rand(), count))


def writes_a_list(x: torch.Tensor):
    values = torch.tensor([1.0, float(x.size(0))])
    values += 1
    return x * 2, values * 2


def returns_a_list(x: torch.Tensor):
    return x * 2, torch.tensor([1.0, float(x.size(0))])[1:]


@needs_torchscript
@pytest.mark.parametrize("function", [writes_a_list, returns_a_list])
@pytest.mark.falls_back(maybe=["unreachable_tensor", "cpu_tensor", "result"])
def test_a_list_that_is_written_or_returned_keeps_its_values(graphed, rand, function):
    scripted = torch.jit.script(function)
    fast = graphed(lambda x: scripted(x))
    for _ in range(CALLS):
        x = rand()
        torch.testing.assert_close(fast(x), function(x))


@needs_torchscript
@pytest.mark.parametrize("shape", [(), (4,)])
def test_a_tensor_that_tracing_made_a_constant(twins, device, rand, shape):
    def build():
        gain = torch.full(shape, 2.0, device=device if shape else "cpu")
        traced = torch.jit.trace(lambda x: x * gain, rand())
        return (lambda x: traced(x)), gain

    both = twins(build)
    # Or TorchScript would turn a tensor with one element into a number.
    with torch.jit.optimized_execution(False):
        both.follows(lambda gain: gain.data.add_(1))
        both.follows(lambda gain: setattr(gain, "data", gain * 2))
