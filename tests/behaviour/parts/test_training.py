"""Parts under autograd, and beside PyTorch's other ways to run a module."""

import gc
import random

import pytest
import torch
from helpers import Twins, assert_same
from helpers.pytorch import network, randn, trainable
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphreplay as gr
from behaviour.parts.shared import SETTLED, noisy, replays_in_part, twins_replay_in_part
from graphreplay.function.wrapper import engine_of

pytestmark = pytest.mark.falls_back("host_random")


def training(make_model, loss_of):
    def build():
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        def step(x):
            x = x + random.random()
            optimizer.zero_grad()
            loss = loss_of(model, x)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, [list(model.parameters()), list(model.buffers())]

    return build


def plain_loss(model, x):
    return model(x).square().mean()


def test_forward_and_backward_replay(twins, device):
    both = twins(training(lambda: trainable(device, nn.BatchNorm1d(4), nn.Dropout(0.2)), plain_loss))
    assert twins_replay_in_part(both) == ["Sequential"]
    (part,) = engine_of(both.fast).parts._parts.values()
    assert part.engine.report().graphs[0].backward_replays > SETTLED // 2


def test_a_module_that_is_called_several_times(twins, device):
    both = twins(training(lambda: trainable(device), lambda model, x: plain_loss(model, model(model(x)))))
    twins_replay_in_part(both)
    assert both.report.parts["Sequential"] > 2 * both.report.partial_calls


def test_under_autocast(twins, device):
    def loss_of(model, x):
        with torch.autocast(device, torch.bfloat16):
            y = model(x)
        assert y.dtype is torch.bfloat16
        return y.float().square().mean()

    twins_replay_in_part(twins(training(lambda: trainable(device), loss_of)))


def test_a_result_that_is_a_view_of_the_argument_can_be_written(twins, device):
    class Halves(nn.Module):
        def forward(self, x):
            return x[:, :2], x[:, 2:].tanh()

    def loss_of(model, x):
        left, right = model[1](model[0](x))
        return (left.mul_(2) * right).mean()

    both = twins(training(lambda: nn.ModuleList([trainable(device), Halves()]), loss_of))
    assert twins_replay_in_part(both) == ["Sequential"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_is_recomputed_after_the_call(graphed, device, rand, reentrant):
    first, second = trainable(device), trainable(device)
    forward = noisy(lambda x: checkpoint(second, first(x), use_reentrant=reentrant).square().mean())
    fast, parameters = graphed(forward), [*first.parameters(), *second.parameters()]

    def gradients(function, x, seed):
        random.seed(seed)
        first.zero_grad(), second.zero_grad()
        function(x).backward()
        return [each.grad for each in parameters]

    for seed in range(SETTLED):
        assert_same(gradients(fast, x := rand(), seed), gradients(forward, x, seed))
    assert list(gr.report(fast).parts) == ["Sequential", "Sequential#2"][: 1 + reentrant]


def test_under_a_transform(graphed, device, rand):
    model = network(device)
    step = noisy(lambda x: torch.func.vmap(model)(model(x)) + torch.func.grad(lambda y: model(y).sum())(x))
    fast = graphed(step)
    replays_in_part(fast, step, rand)
    assert gr.report(fast).parts["Sequential"] == gr.report(fast).partial_calls


def test_compiled_code_stays_compiled(graphed, device, rand):
    class OwnCall(nn.Sequential):
        def __call__(self, x):
            return super().__call__(x)

    first, second, compilations = network(device), OwnCall(network(device)), []

    def compiler(graph, examples):
        compilations.append(graph)
        return lambda *given: [-each for each in graph.forward(*given)]  # shows that it ran

    @torch.compile(backend=compiler)
    def compiled(x):
        return second(x)

    step = noisy(lambda x: compiled(first(x)))
    assert replays_in_part(graphed(step), step, rand) == ["Sequential"]
    assert len(compilations) <= 2


def test_the_module_inside_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        build = training(lambda: nn.parallel.DistributedDataParallel(trainable("cpu")), plain_loss)
        both = Twins(build, lambda: (randn("cpu"),), device="cpu", backend="rehearsal")
        assert twins_replay_in_part(both) == ["DistributedDataParallel.module"]
        # A reducer that outlives the group ends it while holding the GIL, which Gloo's thread may be waiting for.
        del both
        gc.collect()
        assert not any(type(each) is nn.parallel.DistributedDataParallel for each in gc.get_objects())
    finally:
        torch.distributed.destroy_process_group()
