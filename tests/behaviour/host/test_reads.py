"""Values that a call reads from the device, and PyTorch's own checks of them."""

import contextlib
import itertools
import math

import pytest
import torch
from helpers.comparison import assert_same
from torch import nn

import graphreplay as gr


def changed_after_the_read(x):
    total = x.sum()
    before = total.item()
    return before, total.add_(1).item()


READS = {
    "item": lambda x: {"loss": x.square().mean().item()},
    "float": lambda x: float(x.sum()) / 4,
    "whole number": lambda x: (x > 0).sum().item() + int(x.argmax()),
    "tolist": lambda x: (x[:2] * 2).tolist(),
    "cpu": lambda x: (x * 2).cpu(),
    "cpu with ops": lambda x: (x * 2).cpu().softmax(1)[0].to("cpu", torch.float64),
    "cpu and item": lambda x: x.sum().detach().cpu().item(),
    "numpy": lambda x: (x * 2).cpu().numpy(),
    "numpy with ops": lambda x: ((x * 2).cpu().numpy()[0].clip(-1, 1) * 3, (x + 1).cpu().numpy().argmax()),
    "of the argument": lambda x: (x.to("cpu", non_blocking=True), x.sum().item()),
    "changed after the read": changed_after_the_read,
    "larger of two": lambda x: max(x[0].sum().item(), x[1].sum().item()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_that_ends_in_the_result_needs_no_break(pair, read):
    twins = pair(read)
    twins.replays()
    assert twins.report.captures == 1
    assert "pieces" not in str(twins.report)


def test_a_read_of_a_whole_argument_or_state_tensor_is_of_its_values(stateful, rand):
    pair = stateful(lambda state, x: (x.item(), state.scale.item(), x * state.scale), lambda: {"scale": rand(1)})
    pair.follows(lambda state: state.scale.add_(1), lambda: (rand(1),))


USES = {
    "through math": lambda x: math.exp(x.mean().item()),
    "back to the device": lambda x: x / x.abs().max().item(),
    "back in a tensor": lambda x: x + torch.tensor(x.sum().item(), device=x.device),
    "back from the CPU": lambda x: x + (x * 2).cpu().cumsum(1).to(x.device),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_read_can_be_used_in_the_call(pair, use):
    twins = pair(use, tolerance=1e-6)
    twins.replays()
    assert twins.report.captures == 1


BRANCHES = {
    "item": lambda x: x.sum().item() > 0,
    "float": lambda x: float(x.sum()) > 0,
    "tolist": lambda x: x.sum(0, keepdim=True).sum(1).tolist()[0] > 0,
    "numpy": lambda x: x.sum(0).cpu().numpy().sum() > 0,
    "cpu": lambda x: x.sum(0).cpu().sum() > 0,
}


@pytest.mark.parametrize("test", BRANCHES.values(), ids=BRANCHES)
def test_a_compared_read_picks_a_path(stateful, rand, device, test):
    def step(state, x):
        state.n += 1
        state.total.add_(x * state.n)
        first = x.mean().item()
        if test(x):
            state.wins += 1
            return state.total * state.n, first
        return state.total.mul_(0.5) + 1, first * 2

    signs = itertools.cycle([1, 1, 1, 1, -1, -1])
    pair = stateful(step, lambda: {"n": 0, "wins": 0, "total": torch.zeros(4, 8, device=device)})
    for _ in range(40):
        pair.call(lambda: (rand().abs() * next(signs),))
    before = pair.report.replays
    for _ in range(6):
        pair.call(lambda: (rand().abs() * next(signs),))
    assert pair.report.replays == before + 6


def raises_alike(graphed, build, inputs, error):
    """One of the inputs fails. Both copies must raise there and agree after each call, and most calls must replay."""
    torch.manual_seed(0)
    plain, plain_state = build()
    torch.manual_seed(0)
    function, state = build()
    fast, errors = graphed(function), []
    for index, arguments in enumerate(inputs):
        results = []
        for each in (plain, fast):
            torch.manual_seed(index)
            try:
                results.append(each(*arguments))
            except error as raised:
                results.append(str(raised))
                errors.append(index)
        assert_same(*results)
        assert_same(state, plain_state)
    assert len(errors) == 2
    assert gr.report(fast).replays >= len(inputs) - 6


def test_math_that_fails_on_a_read_stops_the_call_there(graphed, rand, device):
    def build():
        counts = torch.zeros(2, device=device)

        def step(x):
            counts[0] += 1
            value = math.log(x.sum().item())
            counts[1] += 1
            return value

        return step, counts

    raises_alike(graphed, build, [(rand().abs() * (i != 10),) for i in range(16)], ValueError)


def test_a_distribution_validates_its_sample(graphed, rand, device):
    def build():
        actor = nn.Linear(8, 3).to(device)
        optimizer = torch.optim.SGD(actor.parameters(), 0.1)

        def update(x, action):
            optimizer.zero_grad()
            torch.distributions.Categorical(logits=actor(x), validate_args=True).log_prob(action).mean().backward()
            optimizer.step()

        return update, actor

    raises_alike(graphed, build, [(rand(), rand(4, 3).argmax(1) + 7 * (i == 10)) for i in range(16)], ValueError)


@pytest.mark.parametrize(
    "sample",
    [
        lambda x: torch.distributions.Normal(x, x, validate_args=True).sample(),
        lambda x: torch.normal(x, x),
        lambda x: torch.normal(1.0, x),
    ],
)
def test_a_normal_sample_checks_its_deviation(graphed, rand, sample):
    inputs = [(rand().abs() * (-1 if i == 10 else 1),) for i in range(16)]
    raises_alike(graphed, lambda: (sample, None), inputs, (ValueError, RuntimeError))


def test_a_normal_sample_is_the_one_that_pytorch_draws(twins, rand):
    twins(
        lambda: (lambda x: (torch.normal(x[0], x.abs()), torch.normal(0.3, x.abs())), None), lambda: (rand(),)
    ).replays()


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_bincount_checks_that_its_values_fit(twins, rand, dtype):
    pair = twins(lambda: (lambda x: x.bincount(minlength=8), None), lambda: (rand(9, 8).argmax(1).to(dtype),))
    pair.replays()
    assert len(pair.call(lambda: (rand(9, 8).argmax(1).to(dtype) + 8,))[0]) > 8
    pair.replays()


def test_bincount_raises_for_a_negative_value(graphed, rand):
    inputs = [(rand(9, 8).argmax(1) - 8 * (i == 10),) for i in range(16)]
    raises_alike(graphed, lambda: (lambda x: x.bincount(minlength=8), None), inputs, RuntimeError)


@pytest.mark.parametrize(
    "solve", [torch.linalg.inv, torch.linalg.cholesky, lambda a: torch.linalg.solve(a, a[:, :1] + 1)]
)
def test_linear_algebra_checks_its_matrix(graphed, rand, device, solve):
    def matrix(is_singular):
        noise = rand(6, 6)
        return (noise @ noise.T + torch.eye(6, device=device)) * (not is_singular)

    raises_alike(graphed, lambda: (solve, None), [(matrix(i == 10),) for i in range(16)], torch.linalg.LinAlgError)


@pytest.mark.parametrize("mode", [torch.no_grad, contextlib.nullcontext])
def test_a_transformer_tests_whether_its_mask_is_causal(twins, rand, device, mode):
    def build():
        model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True).to(device)
        return lambda x, mask: model(x, x, tgt_mask=mask), None

    causal = nn.Transformer.generate_square_subsequent_mask(5, device=device)
    pair = twins(build, lambda: (rand(2, 5, 8), causal.clone()), tolerance=1e-5)
    with mode():
        pair.replays()
        pair.replays(lambda: (rand(2, 5, 8), rand(5, 5)))


@pytest.mark.parametrize(
    "use", [lambda x: f"{x.sum().item():.2f}", lambda x: {x.sum().item(): x}, lambda x: (x * 2).cpu().numpy().nonzero()]
)
def test_a_read_that_cannot_be_followed_is_not_frozen(twins, rand, use):
    pair = twins(lambda: (lambda x: (x + 1, len(use(x))), None), lambda: (rand(),))
    pair.falls_back("host_read", blamed=False)
