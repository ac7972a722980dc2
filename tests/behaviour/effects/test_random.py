"""Random ops follow the seed. `Twins` also requires both calls to leave every generator in the same state."""

import pytest
import torch
from helpers import CALLS, assert_same
from helpers.pytorch import network
from torch import nn

DRAWS = {
    "rand_like": lambda x: x + torch.rand_like(x),
    "randn": lambda x: x + torch.randn(4, device=x.device),
    "randint": lambda x: torch.randint(1000, (9,), device=x.device),
    "dropout": lambda x: nn.functional.dropout(x, 0.5),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()),
    "in place": lambda x: x.exponential_(),
    "several": lambda x: (torch.rand_like(x), torch.randn_like(x), torch.rand_like(x)),
    "discarded": lambda x: (torch.rand_like(x), x + 1)[1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_ops_draw_what_the_plain_call_draws(pair, name):
    pair(DRAWS[name]).replays()


@pytest.mark.parametrize("warmup", [0, 2])
def test_reseeding_and_drawing_between_calls(pair, device, rand, warmup):
    both, x = pair(DRAWS["rand_like"], warmup=warmup), rand()

    def run(function):
        values = []
        for seed in (3, 4, 3):
            torch.manual_seed(seed)
            values += [(function(x), torch.rand(5, device=device), function(x)) for _ in range(2)]
        return values

    assert_same(run(both.fast), run(both.plain))
    assert (both.report.captures, both.report.eager_calls) == (1, warmup)


def test_two_graphs_share_the_generator(pair):
    first, second = pair(DRAWS["dropout"]), pair(DRAWS["randn"])
    for _ in range(CALLS):
        first.call()
        second.call()
    assert first.report.replays == second.report.replays == CALLS - 2


def test_dropout_in_a_module_stops_with_eval(twins, device):
    def build():
        model = network(device, nn.Dropout(0.5))
        return model, model

    twins(build).follows(lambda model: model.eval())


def noise_from_own_generator(device):
    state = {"generator": torch.Generator(device).manual_seed(7)}
    return lambda x: x + torch.rand(4, device=device, generator=state["generator"]) + torch.rand_like(x), state


def test_a_generator_of_the_users_own(twins, device):
    both = twins(lambda: noise_from_own_generator(device))
    both.replays()
    both.change(lambda state: state["generator"].manual_seed(8))
    both.replays(calls=2)
    assert_same(both.state["generator"].get_state(), both.plain_state["generator"].get_state())


def test_a_generator_replaced_by_another(twins, device):
    both = twins(lambda: noise_from_own_generator(device))
    both.follows(lambda state: state.update(generator=torch.Generator(device).manual_seed(9)))


def test_a_generator_as_an_argument(pair, device, rand):
    both = pair(lambda x, generator: x + torch.randn(4, device=device, generator=generator))
    for seed in (1, 2):
        mine, theirs = (torch.Generator(device).manual_seed(seed) for _ in range(2))
        for _ in range(CALLS):
            x = rand()
            assert_same(both.fast(x, mine), both.plain(x, theirs))
    assert both.report.replays == 2 * (CALLS - 2)


def test_seeding_inside_the_body_falls_back(twins, device):
    def build():
        generator = torch.Generator(device)

        def noise(x):
            generator.manual_seed(5)  # blamed
            return x + torch.rand(4, device=device, generator=generator)

        return noise, None

    twins(build).falls_back("generator_state")


def test_seeding_globally_inside_the_body_falls_back(pair):
    def noise(x):
        torch.manual_seed(5)  # blamed
        return x + torch.rand_like(x)

    pair(noise).falls_back("generator_state")


def test_a_generator_made_inside_the_body(pair, device):
    # PyTorch refuses to make a CUDA generator during a capture.
    kind = "capture_failed" if device == "cuda" else "generator_state"
    pair(lambda x: x + torch.rand(4, device=device, generator=torch.Generator(device))).falls_back(
        kind, calls=16, blamed=False
    )


def test_a_failed_capture_draws_nothing(pair):
    def noise(x):
        y = x + torch.rand_like(x)
        return y * float(str(y.sum().item()))  # blamed

    pair(noise).falls_back("host_read")
    pair(DRAWS["dropout"]).replays()
