"""Which graphs are timed against the plain call, and what the times decide."""

from types import SimpleNamespace

import pytest

from graphreplay.function.cache import speed_check


def program(kernel_us, nodes, copied_bytes):
    return SimpleNamespace(
        kernel_seconds=kernel_us * 1e-6, nodes=nodes, copy_seconds=lambda arrays: copied_bytes / 1e11
    )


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
def test_the_verdict(monkeypatch, replay_us, plain_us, loses):
    now, replays, plain_calls = [0.0], iter(replay_us), iter(plain_us)
    monkeypatch.setattr(speed_check, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def taking(times):
        return lambda: now.__setitem__(0, now[0] + next(times) * 1e-6)

    trial = speed_check.SpeedCheck(guard_seconds=5e-6)
    while not trial.is_cleared and trial.verdict is None:
        trial.time(taking(replays), taking(plain_calls), SimpleNamespace(synchronize=int))
    assert trial.verdict == ("a replay takes 305 microseconds, and a plain call 100" if loses else None)
