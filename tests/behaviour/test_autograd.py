"""A graphed module in an ordinary training loop: its forward and backward passes both replay."""

import gc
import itertools
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphreplay as gr

from .loops import STEPS, compare, falls_back, gradients, replays, replays_both_passes, trainable

quiet = pytest.mark.filterwarnings("ignore::graphreplay.FallbackWarning")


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


def test_hooks_on_parameters_and_arguments_run_once(graphed, device, rand):
    def loop(wrap):
        model, seen = trainable(device), [[], [], []]
        fast = wrap(model)
        model[0].weight.register_hook(lambda gradient: seen[0].append("weight") or gradient * 2)
        model[2].bias.register_post_accumulate_grad_hook(lambda bias: seen[1].append(bias.grad.clone()))
        for step in range(STEPS):
            if step == 6:
                model[0].bias.register_hook(torch.neg)
            x = rand().requires_grad_()
            x.register_hook(seen[2].append)
            fast(x).square().sum().backward()
            yield seen, gradients(model)

    assert replays_both_passes(graphed, loop).captures == 1


def test_a_result_that_another_is_made_from_gets_its_whole_gradient(graphed, device, rand):
    def loop(wrap):
        first, second = trainable(device), trainable(device)

        def features_and_scores(x):
            early = first(x)
            features = early.relu()
            return features, second(features) + early, first(features).sum()

        fast, seen = wrap(features_and_scores), []
        for _ in range(STEPS):
            features, scores, total = fast(rand())
            features.retain_grad()
            features.register_hook(lambda gradient: seen.append(gradient) or gradient * 0.5)
            loss = scores.square().sum() + features.sum() + total
            yield torch.autograd.grad(loss, [features, first[0].bias], retain_graph=True)
            loss.backward()
            yield features.grad, seen, gradients(first), gradients(second)

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_python_in_the_backward_pass_reads_its_state_then(graphed, device, rand):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, settings):
            ctx.mask, ctx.settings = x > 0, settings
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            mask = ctx.mask
            del ctx.mask
            return gradient * mask * ctx.settings.gain, None

    def loop(wrap):
        model, settings = trainable(device), types.SimpleNamespace(gain=-1.0, clip=0.5)

        def forward(x):
            hidden = model(x)
            hidden.register_hook(lambda gradient: gradient.clamp(max=settings.clip))
            return Reverse.apply(hidden, settings).sin()

        fast = wrap(forward)
        for step in range(2 * STEPS):
            settings.gain, settings.clip = -1.0, 0.5
            loss = fast(rand()).sum() + fast(rand()).sum()
            settings.gain, settings.clip = (-1.0, 0.5) if step < STEPS else (2.0, 0.1)
            loss.backward()
            yield gradients(model)

    replays_both_passes(graphed, loop)


@quiet
def test_a_backward_pass_with_effects_runs_plainly(graphed, device, rand):
    def loop(wrap):
        model, norms = trainable(device), []
        model[1].register_full_backward_hook(lambda module, below, above: norms.append(above[0].norm().item()))
        fast = wrap(model)
        for _ in range(STEPS):
            (fast(rand()) * fast(rand())).sum().backward()
            yield gradients(model), torch.tensor(norms)

    report = compare(graphed, loop)
    assert report.reasons[0].kind == "host_read" and "the backward pass of" in report.reasons[0].message
    assert report.replays > report.eager_calls and not report.graphs[0].backward_replays


@quiet
def test_sparse_gradients_keep_their_indices(graphed, device, rand):
    def loop(wrap):
        table, kept = nn.Embedding(4, 4, sparse=True).to(device), []
        fast = wrap(table)
        for _ in range(STEPS):
            table.zero_grad()
            fast(rand().argmax(1)).square().sum().backward()
            kept.append(table.weight.grad)
        yield [each.to_dense() for each in kept]

    falls_back(graphed, loop, "unsupported_tensor")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_it(graphed, device, rand, reentrant):
    def loop(wrap):
        model = trainable(device, nn.BatchNorm1d(4), nn.Dropout(0.3))
        fast = wrap(model)
        for _ in range(STEPS):
            x = rand().requires_grad_()
            y = checkpoint(lambda x: fast(fast(x)), x, use_reentrant=reentrant)
            checkpoint(fast, y, use_reentrant=reentrant).square().sum().backward()
            yield x.grad, gradients(model), model.state_dict()

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_a_checkpoint_inside_it(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(lambda x: checkpoint(model, model(x), use_reentrant=False).sin())
        for _ in range(STEPS):
            x = rand().requires_grad_()
            (fast(x) * fast(x * 2)).sum().backward()
            with torch.no_grad():
                model[0].weight.mul_(0.9)
            yield x.grad, gradients(model)

    replays_both_passes(graphed, loop)


@quiet
@pytest.mark.parametrize(("rate", "reentrant", "kind"), [(0.0, True, "gradients"), (0.3, False, "generator_state")])
def test_checkpoints_that_cannot_be_replayed(graphed, device, rand, rate, reentrant, kind):
    def loop(wrap):
        model = trainable(device, nn.Dropout(rate))
        fast = wrap(lambda x: checkpoint(model, model(x), use_reentrant=reentrant))
        for _ in range(STEPS):
            fast(rand()).sum().backward()
            yield gradients(model)

    falls_back(graphed, loop, kind)


@quiet
def test_saved_tensor_hooks_see_every_tensor(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        for _ in range(STEPS):
            with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):
                y = fast(rand())
            y.sum().backward()
            yield gradients(model)

    falls_back(graphed, loop, "gradients")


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


def test_higher_derivatives(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(model)
        for _ in range(STEPS):
            model.zero_grad()
            x = rand().requires_grad_()
            y = fast(x)
            (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
            (bend,) = torch.autograd.grad(slope.square().sum(), x, create_graph=True)
            (fast(x * 2).sum() + y.sum() + slope.sin().sum() + bend.square().sum()).backward()
            yield slope, bend, x.grad, gradients(model)

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_a_derivative_inside_it(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)

        def residual(x, t):
            (slope,) = torch.autograd.grad(model(x * t).sum(), x, create_graph=True)
            return (slope - t).square().mean()

        fast = wrap(residual)
        for _ in range(STEPS):
            fast(rand().requires_grad_(), rand().requires_grad_()).backward()
            yield gradients(model)

    replays_both_passes(graphed, loop)


@quiet
def test_a_derivative_through_an_arguments_history(graphed, device, rand):
    def loop(wrap):
        fast = wrap(lambda x, y: torch.autograd.grad((x * y).sum(), x))
        for step in range(2 * STEPS):
            x = rand().requires_grad_()
            yield fast(x, rand().requires_grad_() if step < STEPS else x.sin())

    assert falls_back(graphed, loop, "gradients").replays == STEPS - 2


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
        compare(lambda model: lambda x: 2 * model(x) - model(x).detach(), loop)
