"""Settings that only the body reads, and statistics of the allocator."""

import contextlib

import pytest
import torch
from helpers import kinds

import graphreplay as gr


@contextlib.contextmanager
def restoring(read, write):
    before = read()
    try:
        yield
    finally:
        write(before)


def deterministic_warnings(value):
    torch.use_deterministic_algorithms(False, warn_only=value)


# name: (read, write, another value)
SETTINGS = {
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled, True),
    "autocast cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled, False),
    "threads": (torch.get_num_threads, torch.set_num_threads, 2),
    "warn only": (torch.is_deterministic_algorithms_warn_only_enabled, deterministic_warnings, True),
    "warn always": (torch.is_warn_always_enabled, torch.set_warn_always, True),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_that_the_body_reads(pair, name):
    read, write, other = SETTINGS[name]
    with restoring(read, write):
        pair(lambda x: x * (2 if read() == other else 3)).follows(lambda _: write(other))


def test_the_dtype_of_an_autocast_that_the_body_enters(pair, device):
    def step(x):
        with torch.autocast(device):
            return x @ x.T

    with restoring(lambda: torch.get_autocast_dtype(device), lambda dtype: torch.set_autocast_dtype(device, dtype)):
        twins = pair(step)
        for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
            torch.set_autocast_dtype(device, dtype)
            assert twins.replays()[0].dtype == dtype
    assert twins.report.captures == 2
    assert "the setting 'autocast" in twins.report.graphs[1].cause


def test_a_setting_that_an_eager_function_changes(graphed, rand):
    values = iter([False] * 6 + [True] * 2)
    switch = gr.eager(lambda: torch.set_warn_always(next(values)))

    def step(x):
        switch()
        return x * (2 if torch.is_warn_always_enabled() else 3)

    fast = graphed(step)
    with restoring(torch.is_warn_always_enabled, torch.set_warn_always):
        for factor in [3] * 6 + [2] * 2:
            x = rand()
            assert torch.equal(fast(x), x * factor)
    assert gr.report(fast).replays


def test_a_setting_that_the_body_leaves_changed(graphed, rand):
    def step(x):
        torch.set_warn_always(True)
        return x + 1

    fast = graphed(step)
    with restoring(torch.is_warn_always_enabled, torch.set_warn_always), pytest.warns(match="leaves the setting"):
        for _ in range(8):
            torch.set_warn_always(False)
            fast(rand())
            assert torch.is_warn_always_enabled()
    assert kinds(fast) == ["ambient"]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("name", ["memory_allocated", "max_memory_reserved", "mem_get_info", "reset_peak_memory_stats"])
def test_memory_statistics(pair, device, name):
    ask = getattr(torch.cuda, name)
    pair(lambda x: (x * 2, ask() is None)).falls_back("opaque_state")  # blamed
