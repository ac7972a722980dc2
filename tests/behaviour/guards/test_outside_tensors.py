"""Modules, parameters and other tensors that the function reaches without being given them."""

import functools
import gc

import pytest
import torch
from helpers import CALLS
from helpers.pytorch import network
from torch import nn
from torch.nn.utils import parametrize


@pytest.fixture(params=["wrapped", "called by a function"])
def both(request, twins, device):
    def build():
        model = network(device, nn.LeakyReLU(0.1), nn.BatchNorm1d(4)).eval()
        return model if request.param == "wrapped" else lambda x: model(x), model

    return twins(build)


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


class Negate(nn.Module):
    def forward(self, x):
        return -x


MODULE_CHANGES = {
    "train()": lambda m: m.train(),
    "train() on one layer": lambda m: m[2].train(),
    "a layer's option": lambda m: setattr(m[1], "negative_slope", 0.9),
    "parameter replaced": lambda m: setattr(m[0], "weight", frozen(-m[0].weight)),
    "parameter removed": lambda m: setattr(m[4], "bias", None),
    "parameter's data replaced": lambda m: setattr(m[0].weight, "data", -m[0].weight),
    "parameter transposed in place": lambda m: m[0].weight.t_(),
    "parameters swapped": lambda m: torch.utils.swap_tensors(m[0].weight, m[4].weight),
    "buffer replaced": lambda m: setattr(m[2], "running_mean", m[2].running_mean + 1),
    "state assigned": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}, assign=True),
    "layer replaced": lambda m: m.__setitem__(3, nn.Sigmoid()),
    "layer appended": lambda m: m.append(Negate()),
    "layer deleted": lambda m: m.__delitem__(3),
    "layer's forward patched": lambda m: setattr(m[3], "forward", torch.cos),
    "forward patched": lambda m: setattr(m, "forward", torch.cos),
    "hook": lambda m: m[0].register_forward_hook(lambda module, args, result: -result),
    "pre-hook": lambda m: m[4].register_forward_pre_hook(lambda module, args: (-args[0],)),
    "hook on the root": lambda m: m.register_forward_hook(lambda module, args, result: -result),
    "parametrization": lambda m: parametrize.register_parametrization(m[0], "weight", Negate()),
}


@pytest.mark.parametrize("name", MODULE_CHANGES)
def test_a_module_changed_after_capture(both, name):
    both.follows(MODULE_CHANGES[name])


def test_weights_updated_in_place_need_no_recapture(both):
    both.follows(lambda m: m[0].weight.neg_())
    both.follows(lambda m: m.load_state_dict({key: value + 1 for key, value in m.state_dict().items()}))
    assert (both.report.captures, both.report.eager_calls) == (1, 2)


def test_train_and_eval_keep_their_graphs(both):
    both.follows(lambda m: m.train())
    for training in (False, True) * 3:
        both.change(lambda m, training=training: m.train(training))
        both.replays(calls=2)
    assert both.report.captures == 2


def test_a_removed_hook_brings_the_first_graph_back(both):
    handles = []
    both.follows(lambda m: handles.append(MODULE_CHANGES["hook"](m)))
    both.follows(lambda m: handles.pop(0).remove())
    assert both.report.captures == 2


def test_a_hook_on_all_modules(both):
    both.replays()
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result + 1):
        both.replays()
    both.replays()


def test_a_module_converted_to_another_dtype_and_back(both, rand):
    both.replays()
    both.change(lambda m: m.double())
    with pytest.raises(RuntimeError, match=r"dtype|Double"):
        both.fast(rand())
    both.replays(lambda: (rand().double(),))
    both.change(lambda m: m.float()[0].weight.neg_())
    both.replays()


def test_a_lazy_module(twins, device):
    with torch.no_grad():
        twins(lambda: (nn.Sequential(nn.LazyLinear(2, device=device)), None)).replays()


def with_table(rand):
    state = {"table": rand(4, 4)}
    return lambda x: x.sum() + state["table"].cumsum(0), state


def free_and_refill(state):
    table = state["table"]
    values, size = -table, table.untyped_storage().nbytes()
    table.untyped_storage().resize_(0)
    state["squatter"] = torch.full_like(values, 99)
    table.untyped_storage().resize_(size)
    table.copy_(values)


def free_and_replace(state):
    values = -state.pop("table")
    gc.collect(0)
    state.update(squatter=torch.full_like(values, 99), table=values)


TENSOR_CHANGES = {
    "replaced": lambda s: s.update(table=-s["table"]),
    "replaced by a view of itself": lambda s: s.update(table=s["table"].t()),
    "replaced by another shape": lambda s: s.update(table=s["table"][:2].clone()),
    "replaced by another dtype": lambda s: s.update(table=s["table"].double()),
    "freed and replaced": free_and_replace,
    "storage freed and refilled": free_and_refill,
    "shrunk": lambda s: s["table"].resize_(2, 4),
    "grown": lambda s: s["table"].resize_(400, 4).fill_(1),
    "unsqueezed": lambda s: s["table"].unsqueeze_(0),
    "restrided": lambda s: s["table"].as_strided_((4, 4), (1, 4)),
    "set to other memory": lambda s: s["table"].set_(-s["table"]),
}


@pytest.mark.parametrize("name", TENSOR_CHANGES)
def test_an_outside_tensor_changed_after_capture(twins, rand, name):
    twins(lambda: with_table(rand)).follows(TENSOR_CHANGES[name])


def test_an_outside_tensor_replaced_before_every_call(twins, rand):
    both = twins(lambda: with_table(rand))
    for _ in range(3 * CALLS):
        both.change(lambda state: state.update(table=rand(4, 4)))
        both.call()
    assert both.report.replays >= 2 * CALLS, both.report


def test_two_outside_tensors_that_come_to_alias(twins, rand):
    def build():
        state = {"a": rand(), "b": rand()}
        return lambda x: state["a"].add_(x) + state["b"], state

    twins(build).follows(lambda state: state.update(b=state["a"]))


def test_a_tensor_cached_by_the_first_call(twins, device):
    def build():
        state = {}

        def shift(x):
            if "ramp" not in state:
                state["ramp"] = torch.arange(4, device=device)
            return x + state["ramp"]

        return shift, state

    both = twins(build)
    both.follows(lambda state: state["ramp"].mul_(3))
    both.follows(lambda state: state.clear())


@pytest.mark.parametrize("warmup", [0, 2])
def test_a_tensor_in_an_lru_cache(twins, device, warmup):
    def build():
        @functools.lru_cache
        def ramp(n):
            return torch.arange(n, device=device)

        return lambda x: x + ramp(4), ramp

    both = twins(build, warmup=warmup)
    both.replays()
    both.change(lambda ramp: ramp(4).mul_(3))
    both.replays()
    both.change(lambda ramp: ramp.cache_clear())
    both.replays()


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_lazy_layer_that_never_runs_is_no_obstacle(twins, device, needs_gradients):
    def build():
        layers = nn.ModuleList([nn.Linear(4, 2, device=device), nn.LazyLinear(2, device=device)])
        return lambda x: layers[0](x) * len(list(layers.parameters())), None

    with torch.set_grad_enabled(needs_gradients):
        twins(build).replays()
