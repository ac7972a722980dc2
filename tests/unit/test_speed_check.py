"""Which graphs are timed against the plain call, and what the times decide."""

import random
from types import SimpleNamespace

import pytest

from graphreplay.function.cache import speed_check


def program(kernel_us, nodes, copied_bytes):
    return SimpleNamespace(
        kernel_seconds=kernel_us * 1e-6, nodes=nodes, copy_seconds=lambda arrays: copied_bytes / 1e11
    )


@pytest.fixture
def decide(monkeypatch):
    """The verdict on calls that take these times."""
    now = [0.0]
    monkeypatch.setattr(speed_check, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def taking(times):
        return lambda: now.__setitem__(0, now[0] + next(times) * 1e-6)

    def verdict(replay_us, plain_us, must_gain=False):
        check, calls = speed_check.SpeedCheck(5e-6, must_gain), [taking(iter(replay_us)), taking(iter(plain_us))]
        while not check.is_cleared and check.verdict is None:
            check.time(*calls, SimpleNamespace(synchronize=int))
        return check.verdict

    return verdict


def test_only_large_copies_or_slow_guards_raise_suspicion():
    assert not speed_check.could_lose(program(15, 2, 1 << 10), (), 20e-6)
    assert not speed_check.could_lose(program(5000, 300, 32 << 20), (), 100e-6)
    assert speed_check.could_lose(program(15, 2, 32 << 20), (), 20e-6)
    assert speed_check.could_lose(program(15, 2, 0), (), 500e-6)


@pytest.mark.parametrize(
    ("replay_us", "plain_us", "loses"),
    [
        ([300] * 4, [100] * 4, True),
        ([300] * 4, [900, 100, 100, 100], True),
        ([130] * 4, [100] * 4, False),
        ([1100] * 4, [1000] * 4, False),
        ([900, 900, 90, 900], [100] * 4, False),
    ],
    ids=["slower", "slow first plain call", "within 50 us", "within 20%", "noisy replays"],
)
def test_the_verdict(decide, replay_us, plain_us, loses):
    verdict = decide(replay_us, plain_us)
    assert verdict == ("a replay takes 305 microseconds, and a plain call 100" if loses else None)


def test_noisy_calls_are_timed_for_longer(decide):
    assert decide([300, 900, 900, 900, 300, 300, 300], [100] * 7) is not None


def test_a_loss_that_stays_within_the_noise_is_tolerated(decide):
    assert decide([4000, 6000, 8000] * 4, [3000, 6000, 8000] * 4, must_gain=True) is None


@pytest.mark.parametrize("must_gain", [False, True])
def test_waiting_for_a_shared_gpu_seldom_costs_a_graph(decide, must_gain):
    rng = random.Random(0)

    def waits():
        while True:
            yield 2000 * rng.randint(1, 6) + rng.gauss(0, 30)

    assert sum(decide(waits(), waits(), must_gain) is not None for _ in range(500)) < 15
