"""The padding check covers gradients, leaves no trace, and recurs."""

import signal
import threading
import types

import pytest
import torch
from helpers import assert_same, counts, falls_back, kinds, loops
from helpers.loops import STEPS, gradients, replays, replays_both_passes
from helpers.pytorch import trainable
from helpers.work import python_runs
from torch import nn

import graphreplay as gr
from graphreplay.function.state.outcome import ComparableCall

ROWS = gr.Buckets({"n": (8,)}, {"x": "n ..."}, "n ...")
SUMMED = gr.Buckets({"n": (8,)}, {"x": "n ..."}, None)


def unit(h):
    return h / h.norm(dim=1, keepdim=True)


def refused(graphed, loop, buckets=ROWS):
    return loops.falls_back(graphed, loop, "padding", buckets=buckets).reasons[0].message


class Centered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


FAULTS = {
    "a norm of zero": unit,
    "a root of zero": lambda h: h.square().sum(1, keepdim=True).sqrt(),
    "a softmax, whose sum has no gradient": lambda h: unit(h).softmax(1),
    "a straight-through mean": lambda h: h + (h.mean(0) - h.mean(0).detach()),
    "a custom backward pass": Centered.apply,
    "a hook": lambda h: (h.register_hook(lambda gradient: gradient / len(gradient)), h * 2)[1],
}


@pytest.mark.parametrize("name", FAULTS)
def test_padding_that_changes_only_the_gradients(graphed, device, rand, name):
    def loop(wrap):
        model = nn.Linear(4, 4, bias=False).to(device)
        fast = wrap(lambda x: FAULTS[name](model(x)))
        for _ in range(STEPS):
            model.zero_grad()
            fast(rand(5, 4))[:, 0].sum().backward()
            yield gradients(model)

    assert "changes the gradient of a tensor of shape (4, 4)" in refused(graphed, loop)


def test_the_gradient_of_an_argument(graphed, rand):
    def loop(wrap):
        fast = wrap(lambda x, options: unit(x * options["gain"]))
        for _ in range(STEPS):
            gain = rand(4).requires_grad_()
            fast(rand(5, 4), {"gain": gain * 2})[:, 0].sum().backward()
            yield gain.grad

    assert "NaN" in refused(graphed, loop)


@pytest.mark.parametrize("stored", [False, True])
def test_gradients_through_state_that_is_carried(graphed, device, rand, stored):
    def loop(wrap):
        state = types.SimpleNamespace(h=None)

        def advance(x):
            total = unit(x * state.h).nan_to_num().sum(0)
            state.h = total if stored else state.h * 2
            return x * 2 if stored else unit(x * state.h)

        fast = wrap(advance)
        for _ in range(STEPS):
            first = rand(4).requires_grad_()
            state.h = first * 1
            y = fast(rand(5, 4))
            (state.h if stored else y)[..., 0].sum().backward()
            yield first.grad

    assert "NaN" in refused(graphed, loop)


def test_the_gradient_of_a_value_that_is_left_in_an_argument(graphed, device, rand):
    def loop(wrap):
        model = nn.Linear(4, 4, bias=False).to(device)
        fast = wrap(lambda x, losses: losses.update(first=unit(model(x)).nan_to_num()[:, 0].sum()))
        for _ in range(STEPS):
            fast(rand(5, 4), losses := {})
            losses["first"].backward()
            yield gradients(model)

    assert "NaN" in refused(graphed, loop, SUMMED)


def test_checks_while_backward_passes_are_pending(graphed, device, rand):
    def loop(wrap):
        model, state = trainable(device), types.SimpleNamespace(h=rand(4).requires_grad_() * 1)

        def advance(x):
            state.h = model(state.h).tanh()
            return model(x) * state.h

        fast = wrap(advance)
        sum(fast(rand(5, 4)).sin().sum() for _ in range(3 * STEPS)).backward()
        yield gradients(model)

    replays_both_passes(graphed, loop, tolerance=1e-4, buckets=ROWS)


def test_a_result_that_cannot_be_differentiated_hides_nothing(graphed, device, rand):
    def loop(wrap):
        model = nn.Linear(4, 4, bias=False).to(device)
        fast = wrap(lambda x: (unit(h := model(x)), torch.igamma(h.abs() + 1, x.abs() + 1)))
        for _ in range(STEPS):
            fast(rand(5, 4))[0][:, 0].sum().backward()
            yield gradients(model)

    assert "NaN" in refused(graphed, loop)


def test_a_function_with_no_derivative_replays(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(lambda x: torch.igamma(model(x).abs() + 1, x.abs() + 1))
        yield [fast(rand(5, 4)) for _ in range(STEPS)]

    replays(graphed, loop, buckets=ROWS)


def test_the_check_runs_no_hook_and_leaves_no_gradient(graphed, device, rand):
    def loop(wrap):
        model, encoder, seen = trainable(device), trainable(device), []
        for parameter in (*model.parameters(), *encoder.parameters()):
            parameter.register_hook(lambda gradient: seen.append(gradient.shape))
            parameter.register_post_accumulate_grad_hook(lambda _: seen.append("added"))
        fast = wrap(lambda x: model(x))
        for _ in range(STEPS):
            x = encoder(rand(5, 4))
            x.retain_grad(), x.register_hook(lambda _: seen.append("argument"))
            y = fast(x)
            yield len(seen), x.grad, gradients(model), torch.rand(2), torch.rand(2, device=device)
            y.square().sum().backward()
            yield x.grad, gradients(model), gradients(encoder)

    replays_both_passes(graphed, loop, buckets=ROWS)


def test_writes_in_the_checked_backward_pass_are_undone(graphed, device, rand):
    def loop(wrap):
        model, total = trainable(device), torch.zeros(4, device=device)

        def forward(x):
            h = model(x)
            h.register_hook(lambda gradient: (total.add_(gradient.sum(0)), None)[1])
            return h * 2

        fast = wrap(forward)
        for _ in range(STEPS):
            fast(rand(5, 4)).sin().sum().backward()
            yield total, gradients(model)

    replays_both_passes(graphed, loop, buckets=ROWS)


@pytest.mark.falls_back("io")
def test_a_backward_pass_that_prints_is_not_checked(graphed, device, rand, capsys):
    model = trainable(device)
    fast = graphed(lambda x: ((h := model(x)).register_hook(lambda _: print("hook")), h * 2)[1], buckets=ROWS)
    for _ in range(STEPS):
        fast(rand(5, 4)).sum().backward()
    assert capsys.readouterr().out == "hook\n" * STEPS
    assert "cannot be checked" in gr.report(fast).reasons[0].message


@pytest.mark.parametrize("mixed", [False, True])
def test_gradients_that_are_only_rounding_errors_pass(graphed, device, rand, mixed):
    """The keys' bias has none."""

    def loop(wrap):
        query, key, value = layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)).to(device)

        def attend(x, mask):
            scores = query(x) @ key(x).t()
            return scores.masked_fill(~mask, -torch.inf).softmax(1) @ value(x)

        fast = wrap(attend)
        for step in range(3 * STEPS):
            layers.zero_grad()
            x = rand(9 + step, 8)
            with torch.autocast(device, torch.bfloat16, enabled=mixed):
                y = fast(x, torch.ones(len(x), dtype=torch.bool, device=device))
            y.float().sin().mean().backward()
            yield gradients(layers)

    buckets = gr.Buckets({"n": (64,)}, {"x": "n _", "mask": "n"}, "n _")
    replays_both_passes(graphed, loop, tolerance=5e-2 if mixed else 1e-4, buckets=buckets)


def stepping(device, rand, loss_of, rate, how="backward"):
    """Its steps leave neither a loss nor a gradient."""

    def loop(wrap):
        model = nn.Linear(4, 4, bias=False).to(device)
        optimizer = torch.optim.SGD(model.parameters(), rate)

        def step(x):
            if how == "backward":
                loss_of(model(x)).backward()
                optimizer.step()
                optimizer.zero_grad()
            else:
                (gradient,) = torch.autograd.grad(loss_of(model(x)), model.weight)
                model.weight.data.sub_(rate * gradient)

        fast = wrap(step)
        for _ in range(STEPS):
            fast(rand(5, 4))
            yield model.weight

    return loop


@pytest.mark.parametrize("how", ["backward", "grad"])
def test_a_small_learning_rate_hides_no_wrong_gradient(graphed, device, rand, how):
    loop = stepping(device, rand, lambda h: h.square().mean(), 1e-4, how)
    assert "the update of a parameter" in refused(graphed, loop, SUMMED)


def test_a_whole_step_whose_gradients_turn_into_nan(graphed, device, rand):
    refused(graphed, stepping(device, rand, lambda h: unit(h).nan_to_num()[:, 0].sum(), 0.1), SUMMED)


@pytest.mark.parametrize("rate", [0.1, 1e-4, 1e-8])
def test_a_whole_step_that_ignores_its_padding_replays(graphed, device, rand, rate):
    replays(graphed, stepping(device, rand, lambda h: h.sin().sum(), rate), buckets=SUMMED)


def test_a_layer_that_starts_at_zero(graphed, device, rand):
    def loop(wrap):
        layer = nn.Linear(4, 4).to(device).requires_grad_(False)
        layer.weight.zero_(), layer.bias.zero_()
        fast = wrap(lambda x: layer(x - x.mean(0)))
        for step in range(3 * STEPS):
            if step == 2 * STEPS:
                layer.weight.copy_(rand(4, 4))
            yield fast(rand(5, 4))

    assert "earlier checks passed" in refused(graphed, loop)


def test_a_warm_up_on_zeros(graphed, rand):
    def loop(wrap):
        fast = wrap(lambda x: x - x.mean(0) + 1)
        yield [fast(rand(5, 4) * (step >= 2 * STEPS)) for step in range(3 * STEPS)]

    refused(graphed, loop)


@pytest.mark.parametrize("hidden_calls", [4, 30, 300])
def test_a_fault_that_early_values_hide_is_found_later(graphed, device, rand, hidden_calls):
    gain = torch.zeros((), device=device)

    def function(x):
        return x + gain * x.mean(0)

    fast = graphed(function, buckets=ROWS)
    for _ in range(hidden_calls):
        fast(rand(5, 4))
    assert gr.report(fast).replays == hidden_calls - 2
    gain.fill_(1)
    with falls_back(fast, "padding", blamed=False):
        for _ in range(4 * hidden_calls):
            fast(rand(5, 4))
    assert_same(fast(x := rand(5, 4)), function(x))


@pytest.mark.parametrize("mode", ["plain", "requires_grad", "inference"])
def test_a_write_that_no_version_counts_reaches_the_true_argument(graphed, device, rand, mode):
    gain = torch.ones((), device=device)

    def function(x):
        x.data.mul_(gain)
        return x + 1

    fast = graphed(function, buckets=ROWS, strict=True)
    with torch.inference_mode(mode == "inference"):
        for call in range(16):
            gain.fill_(1 if call < 10 else call)
            x = rand(5, 4).requires_grad_(mode == "requires_grad")
            twin = x.detach().clone()
            assert_same((fast(x).detach(), x.detach()), (function(twin), twin))
            assert mode == "inference" or x._version == 0
    assert gr.report(fast).replays >= 13


@pytest.mark.parametrize(("scale", "most"), [(1, 7), (0, 39)])
def test_checks_grow_rare(graphed, rand, scale, most):
    fast, slow_calls = graphed(lambda x: x * scale, buckets=ROWS), 0
    for _ in range(1000):
        with python_runs(__file__) as runs:
            fast(rand(5, 4))
        slow_calls += bool(runs)
    checks = slow_calls - 1  # the other is the capture
    assert 5 < checks <= most and counts(fast) == (1, 998, 2) and not kinds(fast)


def test_a_step_that_converges_goes_on_replaying(graphed, device, rand):
    """Its gradients end as rounding errors, which depend on the order of the sums."""
    model, truth = nn.Linear(4, 4).to(device), rand(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)

    def step(x, mask):
        optimizer.zero_grad()
        # The scale rounds differently with padding, whichever kernels the device has.
        scale = 1 + 1 / len(x)
        errors = (model(x) * scale / scale - x @ truth).square().sum(1) * mask
        (errors.sum() / mask.sum()).backward()
        optimizer.step()

    fast = graphed(step, buckets=gr.Buckets({"n": (512,)}, {"x": "n _", "mask": "n"}, None))
    for _ in range(300):
        fast(rand(301, 4), torch.ones(301, device=device))
    assert model.weight.grad.abs().max() < 1e-5 and gr.report(fast).replays > 290


def test_a_timeout_during_a_check_reaches_the_caller(graphed, device, rand, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    def interrupted(*arguments, outcome=ComparableCall.outcome):
        signal.raise_signal(signal.SIGINT)
        return outcome(*arguments)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread handles signals")
    model = trainable(device)
    fast, handler = graphed(lambda x: model(x), buckets=ROWS), signal.signal(signal.SIGINT, time_out)
    try:
        for _ in range(3):
            fast(rand(5, 4))
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(ComparableCall, "outcome", interrupted)
            fast(rand(5, 4))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same(fast(x := rand(5, 4)), model(x))
    assert gr.report(fast).replays == 2 and not kinds(fast)
