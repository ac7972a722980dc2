"""A graphed module in an ordinary training loop: its forward and backward passes both replay."""

import gc
import itertools
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers.loops import STEPS, compare, falls_back, gradients, replays, replays_both_passes
from helpers.pytorch import needs_torchscript, trainable
from torch import nn

import graphreplay as gr
from graphreplay.frameworks.torch.training.leaves import PrivateLeaves


@pytest.mark.parametrize("warmup", [0, 1, 2])
@pytest.mark.parametrize("optimize", [True, False])
def test_a_training_loop(graphed, device, rand, warmup, optimize):
    def loop(wrap):
        model = trainable(device, nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4), nn.ReLU(inplace=True))
        fast, optimizer = wrap(model), torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(STEPS):
            optimizer.zero_grad()
            x = rand(6, 4).requires_grad_()
            loss = fast(x * 2).square().mean()
            loss.backward()
            optimizer.step()
            yield loss, x.grad, gradients(model), model.state_dict()

    report = replays_both_passes(graphed, loop, tolerance=0, warmup=warmup, optimize=optimize)
    assert report.graphs[0].backward_replays == report.replays


@pytest.mark.parametrize("outputs", ["fresh", "borrowed"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_and_alias_nothing(graphed, device, rand, set_to_none, outputs):
    def loop(wrap):
        model, kept = trainable(device, nn.Linear(4, 4), nn.Linear(4, 4)), []
        fast = wrap(model)
        for _ in range(4):
            model.zero_grad(set_to_none)
            for _ in range(3):
                fast(rand()).sum().backward()
            kept.append(gradients(model))
            yield kept

    replays_both_passes(graphed, loop, outputs=outputs)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_backward_passes_in_any_order(graphed, device, rand, order):
    def loop(wrap):
        model = trainable(device, nn.BatchNorm1d(4), nn.Dropout(0.3))
        fast = wrap(model)
        for _ in range(4):
            losses = [fast(rand()).square().sum() for _ in order]
            for index in order:
                model.zero_grad()
                losses[index].backward()
                yield gradients(model)

    replays_both_passes(graphed, loop)


def test_other_shapes_and_modes_between_the_passes(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        for _ in range(STEPS):
            with torch.no_grad():
                yield fast(rand(5, 4))
            loss = fast(rand()).square().sum()
            with torch.inference_mode():
                fast(rand())
            (loss + fast(rand(7, 4)).sin().sum()).backward()
            yield gradients(model)

    replays_both_passes(graphed, loop)


def test_a_recurrent_state_keeps_its_history(graphed, device, rand):
    def loop(wrap):
        cell, state = nn.Linear(4, 4).to(device), types.SimpleNamespace(h=None)

        def advance(x):
            state.h = cell(state.h + x).tanh()

        fast = wrap(advance)
        for _ in range(6):
            state.h = rand()
            for _ in range(5):
                fast(rand())
            state.h.sum().backward()
            yield gradients(cell)

    replays_both_passes(graphed, loop)


def test_a_backward_pass_that_never_comes_holds_no_memory(graphed, device, rand):
    model = trainable(device)
    fast = graphed(model)
    for _ in range(4):
        pending = fast(rand())
    fast(rand())
    copy = weakref.ref(pending.grad_fn.call[1].copy)
    del pending
    assert copy() is None and gr.report(fast).replays == 3


def test_an_ordinary_loop_copies_no_activations(graphed, device, rand):
    fast = graphed(trainable(device))
    results = []
    for _ in range(6):
        results.append(fast(rand()))
        results[-1].sum().backward()
    assert [each.grad_fn.call[1].copy for each in results[2:]] == [None] * 4
    assert gr.report(fast).graphs[0].backward_replays == 4


def test_a_pending_backward_pass_outlives_the_wrapper(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        losses = [fast(rand()).square().sum() for _ in range(6)]
        if fast is not model:
            gr.release(fast)
        gc.collect()
        sum(losses).backward()
        yield gradients(model)

    replays(graphed, loop)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.actor, self.critic, self.unused, self.frozen = (nn.Linear(4, 4) for _ in range(5))
        self.frozen.requires_grad_(False)
        self.spread = nn.Parameter(torch.ones(4))

    def forward(self, x):
        hidden = self.trunk(self.frozen(self.trunk(x))).tanh()
        mean = self.actor(hidden)
        return {
            "mean": mean,
            "spread": self.spread.expand_as(mean),
            "value": self.critic(hidden),
            "best": mean.argmax(),
        }


@pytest.mark.parametrize("used", [("mean",), ("value", "spread"), ("mean", "value", "spread")])
def test_unused_frozen_and_shared_parameters(graphed, device, rand, used):
    def loop(wrap):
        model = Heads().to(device)
        fast = wrap(model)
        for step in range(STEPS):
            model.zero_grad()
            result = fast(rand())
            sum(result[name].square().sum() for name in (used if step % 3 else ("value",))).backward()
            yield result, gradients(model)

    replays_both_passes(graphed, loop)


def test_freezing_a_parameter_later(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        for step in range(3 * STEPS):
            model[0].weight.requires_grad_(step // STEPS != 1)
            model.zero_grad()
            fast(rand()).sum().backward()
            yield gradients(model)

    assert replays_both_passes(graphed, loop).captures == 2


def test_retain_graph(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        for _ in range(STEPS):
            y = fast(rand())
            y.sum().backward(retain_graph=True)
            fast(rand())
            y.square().sum().backward()
            yield gradients(model)
            with pytest.raises(RuntimeError, match="a second time"):
                y.sum().backward()

    replays_both_passes(graphed, loop)


def test_independent_results_have_their_own_backward_passes(graphed, device, rand):
    def loop(wrap):
        towers = nn.ModuleList([trainable(device), trainable(device)])
        fast = wrap(lambda x: [tower(x) for tower in towers])
        for _ in range(STEPS):
            first, second = fast(rand())
            first.sum().backward()
            with torch.no_grad():
                towers[0][2].weight.mul_(0.9)
            fast(rand())
            second.sum().backward()
            yield gradients(towers)

    replays_both_passes(graphed, loop)


def test_a_weight_overwritten_before_the_backward_pass_raises(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        for _ in range(STEPS):
            y = fast(rand())
            with torch.no_grad():
                model[2].weight.mul_(0.9)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.sum().backward()
            yield y

    replays(graphed, loop)


def test_autograd_grad_leaves_the_gradients_alone(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        for _ in range(STEPS):
            x = rand().requires_grad_()
            yield torch.autograd.grad(fast(x).square().sum(), [x, model[0].bias]), gradients(model), x.grad

    replays_both_passes(graphed, loop)


def test_a_result_can_be_changed_in_place(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(lambda x: model(x)[1:])
        for _ in range(STEPS):
            fast(rand()).mul_(3).relu_().sum().backward()
            yield gradients(model)

    replays_both_passes(graphed, loop)


def test_a_backward_pass_reaches_only_what_it_would_plainly(graphed, device, rand):
    def loop(wrap):
        model, encoder, seen = Heads().to(device), trainable(device), []
        model.critic.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.sum()))
        model.actor.bias.register_hook(torch.neg)
        fast = wrap(lambda z: (model(z.detach()), model.unused(z)))
        for step in range(STEPS):
            heads, other = fast(encoder(rand()))
            heads["mean" if step % 2 else "value"].sum().backward()
            other.sum().backward()
            yield seen, gradients(model), gradients(encoder)

    replays_both_passes(graphed, loop, tolerance=0)


def test_results_that_share_memory_can_be_changed_in_place(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(lambda x: ((y := model(x)), y[-1], y.detach(), (z := y * 2)[:2], z[1:]))
        for _ in range(STEPS):
            results = fast(rand())
            results[1].mul_(3)
            results[3].add_(1)
            sum(each.square().sum() for each in results).backward()
            yield results, gradients(model)

    replays_both_passes(graphed, loop, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "prepare",
    [
        pytest.param(lambda module: torch.jit.script(module), marks=needs_torchscript),
        lambda module: torch.compile(module, backend="aot_eager"),
    ],
)
def test_scripted_and_compiled_modules_keep_their_gradients(graphed, device, rand, prepare):
    def loop(wrap):
        model = nn.Sequential(trainable(device), prepare(trainable(device)))
        fast = wrap(model)
        for _ in range(STEPS):
            fast(rand()).sum().backward()
            yield gradients(model)

    falls_back(graphed, loop, "gradients", "whole step")


def test_history_that_another_thread_builds_during_the_capture_is_not_lost(graphed, device, rand, monkeypatch):
    def loop(wrap):
        model, x, others = trainable(device), rand(), []
        fast, enter = wrap(model), PrivateLeaves.__enter__

        def enter_and_interleave(leaves):
            enter(leaves)
            with ThreadPoolExecutor(1) as pool:
                others.append(pool.submit(lambda: model(x).sum()).result())

        with monkeypatch.context() as patch:
            patch.setattr(PrivateLeaves, "__enter__", enter_and_interleave)
            for _ in range(6):
                fast(rand()).sum().backward()
        assert others or fast is model
        (others[0] if others else model(x).sum()).backward()
        yield gradients(model)

    # On a GPU, that history ties the leaves to the default stream, and the backward pass then runs plainly.
    assert compare(graphed, loop, fallbacks=["other_stream"] if device == "cuda" else []).replays == 4


def test_lazy_modules_and_hooks_with_no_warm_up(graphed, device, rand):
    def loop(wrap):
        model = nn.Sequential(nn.LazyLinear(4, device=device), nn.Tanh())
        model[1].register_forward_hook(lambda module, args, result: result * 2)
        fast = wrap(model)
        for _ in range(2 * STEPS):
            fast(rand().requires_grad_().sin()).sum().backward()
            yield gradients(model)

    replays_both_passes(graphed, loop, warmup=0)


def test_sparse_gradients_keep_their_indices(graphed, device, rand):
    def loop(wrap):
        table, kept = nn.Embedding(4, 4, sparse=True).to(device), []
        fast = wrap(table)
        for _ in range(STEPS):
            table.zero_grad()
            fast(rand().argmax(1)).square().sum().backward()
            kept.append(table.weight.grad)
        yield [each.to_dense() for each in kept]

    assert falls_back(graphed, loop, "unsupported_tensor").reasons[0].file == __file__


def test_autocast(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                y = fast(rand())
            y.float().square().mean().backward()
            optimizer.step()
            yield y, gradients(model)

    replays_both_passes(graphed, loop, tolerance=0)


def test_an_outside_tensor_with_history(graphed, device, rand):
    def loop(wrap):
        weight = rand().requires_grad_()
        doubled = weight * 2
        fast = wrap(lambda x: (x * doubled).sin() * weight)
        for _ in range(STEPS):
            fast(rand()).sum().backward(retain_graph=True)
            yield weight.grad

    replays_both_passes(graphed, loop)


LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(6, 6, 3), nn.GroupNorm(2, 6), nn.MaxPool1d(2), nn.GELU()),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True),
    "LSTM": lambda: nn.LSTM(8, 8, batch_first=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_stock_layers(graphed, device, rand, name):
    def loop(wrap):
        model = LAYERS[name]().to(device)
        fast, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(STEPS):
            optimizer.zero_grad()
            results = [fast(rand(2, 6, 8)) for _ in range(2)]
            sum((each[0] if name == "LSTM" else each).sin().sum() for each in results).backward()
            optimizer.step()
            yield gradients(model)

    replays_both_passes(graphed, loop, tolerance=1e-3)


def test_a_hugging_face_model_with_its_loss(graphed, device, rand):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}

    def loop(wrap):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=9, use_cache=False))
        fast = wrap(model.to(device))
        for _ in range(STEPS):
            model.zero_grad()
            tokens = rand(2, 5, 9).argmax(-1)
            fast(tokens, labels=tokens).loss.backward()
            yield gradients(model)

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_the_comparison_notices_a_wrong_gradient(device, rand):
    def loop(wrap):
        model = trainable(device)
        wrap(model)(rand()).sum().backward()
        yield gradients(model)

    with pytest.raises(AssertionError, match="not close"):
        replays(lambda model: lambda x: 2 * model(x) - model(x).detach(), loop)
