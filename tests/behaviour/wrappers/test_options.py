"""Each option of `graphed`, and what is said about a bad one."""

import hashlib

import pytest
import torch
from helpers import CALLS, assert_same, counts, kinds
from helpers.pytorch import network

import graphreplay as gr


def wave(x):
    return x.sin() * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("warmup", value) for value in (-1, 1.5, "2", None, True)],
        *[("max_graphs", value) for value in (0, -3, 2.0, None)],
        *[("strict", value) for value in ("yes", None)],
        *[("key", value) for value in ("name", 3)],
        *[("outputs", value) for value in ("copy", None, ["fresh"])],
        *[("backend", value) for value in ("gpu", "CUDA", None)],
    ],
)
def test_a_bad_option_raises_at_decoration_and_names_itself(name, value):
    for decorate in (lambda: gr.graphed(wave, **{name: value}), lambda: gr.graphed(**{name: value})):
        with pytest.raises(gr.InputError, match=name) as caught:
            decorate()
        assert repr(value) in str(caught.value)
        assert isinstance(caught.value, ValueError)


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="warm_up"):
        gr.graphed(wave, warm_up=1)


@pytest.mark.parametrize("target", [3, None, "wave"])
def test_only_callables_can_be_wrapped(target):
    with pytest.raises(gr.InputError, match="function"):
        gr.graphed(target)


def test_a_bad_backend_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("GRAPHREPLAY_BACKEND", "fast")
    with pytest.raises(gr.InputError, match="GRAPHREPLAY_BACKEND"):
        gr.graphed(wave)


@pytest.mark.parametrize("warmup", [0, 1, 2, 5])
def test_warmup_counts_the_plain_calls_of_each_signature(pair, rand, warmup):
    both = pair(wave, warmup=warmup)
    both.replays()
    assert counts(both.fast) == (1, CALLS - warmup, warmup)
    both.replays(lambda: (rand(5),))
    assert counts(both.fast) == (2, 2 * (CALLS - warmup), 2 * warmup)


def test_a_model_without_warmup(twins, device):
    twins(lambda: (network(device), None), warmup=0).replays()


def test_strict_changes_nothing_for_code_that_graphs(pair):
    pair(wave, strict=True).replays()


def test_max_graphs_drops_the_least_recently_used(pair, rand):
    both = pair(wave, max_graphs=2)
    for rows in (1, 2, 1, 3):
        both.replays(lambda rows=rows: (rand(rows, 4),))
    assert [graph.number for graph in both.report.graphs] == [1, 3]
    both.replays(lambda: (rand(1, 4),), calls=2)
    both.replays(lambda: (rand(2, 4),))
    assert [graph.number for graph in both.report.graphs] == [1, 4]


def test_a_result_outlives_its_evicted_graph(pair, rand):
    both = pair(wave, max_graphs=1)
    result, (x,) = both.replays()
    both.replays(lambda: (rand(4, 3),))
    assert_same(result, wave(x))


def test_key_gets_the_arguments_and_joins_the_signature(graphed, rand):
    version, seen = [0], []

    def key(*args, **kwargs):
        seen.append((args, kwargs))
        return version[0]

    fast = graphed(lambda x, *, n: x * n, key=key)
    for version[0] in [0] * 4 + [1] * 4 + [0] * 4:
        x = rand()
        assert_same(fast(x, n=3), x * 3)
        assert seen[-1][0][0] is x
        assert seen[-1][1] == {"n": 3}
    assert counts(fast) == (2, 8, 4)


def test_key_covers_state_that_no_guard_sees(pair):
    both = pair(lambda x: x * torch.get_num_threads(), key=lambda x: torch.get_num_threads())
    threads = torch.get_num_threads()
    try:
        for count in (1, 2, 1):
            torch.set_num_threads(count)
            both.replays()
    finally:
        torch.set_num_threads(threads)
    assert both.report.captures == 2


def digest_and_reader():
    digest = hashlib.sha256()
    return lambda x: x * digest.digest()[0], digest  # blamed


def test_an_extension_object_needs_a_key(twins):
    twins(digest_and_reader).falls_back("opaque_state")
    both = twins(digest_and_reader, key=lambda x: both.state.digest())
    both.follows(lambda digest: digest.update(b"more"))


def test_an_unhashable_key_is_named(graphed, rand):
    with pytest.raises(gr.InputError, match=r"key.*hashable"):
        graphed(wave, key=lambda x: [1])(rand())


def test_borrowed_outputs_are_the_graphs_own_buffers(pair):
    both = pair(wave, outputs="borrowed")
    first, _ = both.replays()
    second, _ = both.call()
    assert first.data_ptr() == second.data_ptr()


def test_a_borrowed_output_can_be_the_next_input(graphed, rand):
    def step(x):
        return (x + 1).flip(0) * 0.5 + x

    fast = graphed(step, outputs="borrowed")
    got = want = rand()
    for _ in range(CALLS):
        got, want = fast(got), step(want)
        assert_same(got, want)
    assert counts(fast) == (1, CALLS - 2, 2)


def test_backend_off_runs_plainly_and_says_so(rand):
    fast = gr.graphed(wave, backend="off")
    for _ in range(CALLS):
        x = rand()
        assert_same(fast(x), wave(x))
    assert counts(fast) == (0, 0, CALLS)
    assert kinds(fast) == ["off"]


def test_the_environment_only_sets_what_auto_means(graphed, rand, monkeypatch):
    monkeypatch.setenv("GRAPHREPLAY_BACKEND", "off")
    automatic, explicit = gr.graphed(wave), graphed(wave)
    for _ in range(CALLS):
        automatic(rand())
        explicit(rand())
    assert kinds(automatic) == ["off"]
    assert counts(explicit) == (1, CALLS - 2, 2)


def test_auto_runs_cpu_work_plainly_without_a_warning():
    fast = gr.graphed(wave)
    for _ in range(CALLS):
        x = torch.randn(3)
        assert_same(fast(x), wave(x))
    assert counts(fast) == (0, 0, CALLS)
    assert kinds(fast) == ["no_gpu_work" if torch.cuda.is_available() else "unsupported"]
