"""Each pass applies where it should, changes no bit, and stays away from what it does not understand."""

import pytest
import torch
from helpers import counts
from helpers.pytorch import executables
from torch import nn

import graphreplay as gr
from graphreplay.driver import nodes
from graphreplay.frameworks.torch.cuda import rebinding
from graphreplay.function.cache import speed_check
from graphreplay.runtime.trials import TrialRunner
from graphreplay.tuning import TUNING

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unfused")]


def sample(*shape, dtype=torch.float32):
    return torch.randn(shape or (16, 64), device="cuda", dtype=dtype)


def compare(function, make=lambda: (sample(),), calls=12, **options):
    """Returns the notes of the passes, once results and arguments have matched the graph as captured."""
    fast, captured = (gr.graphed(function, strict=True, optimize=each, **options) for each in (True, False))
    kept = []
    for call in range(calls):
        outcomes = []
        for wrapper in (fast, captured):
            torch.manual_seed(call)
            arguments = make()
            outcomes.append((wrapper(*arguments), arguments, torch.rand(2, device="cuda")))
        kept.append(outcomes)
    for got, want in kept:
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    (graph,) = gr.report(fast).graphs
    assert graph.replays == calls - 2
    assert gr.report(captured).graphs[0].passes == []
    return dict(note.split(": ", 1) for note in graph.passes)


def branches(x):
    return sum((x * n).sin().cos().exp() for n in range(1, 5))


@pytest.mark.rewires
@pytest.mark.parametrize("candidate", TUNING.rewiring_candidates)
def test_independent_ops_are_rewired_and_buffers_rebound(monkeypatch, candidate):
    monkeypatch.setattr(TUNING, "rewiring_candidates", [candidate])
    notes = compare(branches)
    assert ("critical path first" in notes["rewired"]) == candidate[1]
    assert notes["rebound"] == "1 of 1 inputs, 1 of 1 results"


def test_bindings_that_cannot_edit_edges_leave_the_chain_and_say_so(monkeypatch):
    fault = nodes.edge_data_fault() or "an injected fault"
    monkeypatch.setattr(nodes, "edge_data_fault", lambda: fault)
    notes = compare(branches)
    assert (notes["not rewired"], notes["rebound"]) == (fault, "1 of 1 inputs, 1 of 1 results")


@pytest.mark.rewires
def test_a_chain_stays_one():
    assert compare(lambda x: x.sin().cos())["not rewired"] == "no two of its ops are independent"


@pytest.mark.rewires
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_matrix_products_get_a_workspace_each(dtype):
    weights = [sample(64, 4096, dtype=dtype) for _ in range(4)]
    notes = compare(lambda x: [x @ weight.t() for weight in weights], lambda: (sample(64, 4096, dtype=dtype),), 40)
    assert "a workspace per branch" in notes["rewired"]
    assert "4 of 4 results" in notes["rebound"]


@pytest.mark.rewires
def test_random_ops_follow_the_seed_when_rewired():
    assert "rewired" in compare(lambda x: branches(x + torch.rand_like(x)) + nn.functional.dropout(x))


@pytest.mark.rewires
def test_trials_leave_no_effect_and_undeclared_writes_keep_their_order():
    norms = [nn.BatchNorm1d(64).cuda().requires_grad_(False) for _ in range(2)]
    steps = [lambda x, norm=norm: branches(norm(x)) + norm.running_mean + norm(x * 2) for norm in norms]
    fast = gr.graphed(steps[0], strict=True)
    for _ in range(8):
        x = sample()
        torch.testing.assert_close(fast(x), steps[1](x))
        torch.testing.assert_close(norms[0].state_dict(), norms[1].state_dict())
    assert any(note.startswith("rewired") for note in gr.report(fast).graphs[0].passes)


def test_constants_are_computed_once():
    def masked(x):
        mask = torch.ones(16, 64, device="cuda").tril()
        total = torch.zeros(16, 64, device="cuda")
        return total.add_(x * mask), mask

    assert compare(masked)["folded"].startswith("3 ops")


def test_an_unaligned_input_is_copied():
    offsets = iter([each for each in (0, 0, 0, 1, 64, 3, 0, 2, 0, 64, 1, 0) for _ in range(2)])

    def make():
        start = next(offsets)
        return (sample(2048)[start : start + 1024],)

    assert "1 of 1 inputs" in compare(lambda x: x.mul_(2) + 1, make)["rebound"]


def test_many_inputs_are_copied_together():
    def make():
        return tuple(sample(33)[1:] for _ in range(6))

    assert "rebound" in compare(lambda *xs: torch.stack(xs).sum(0), make)


def test_a_missed_address_is_caught_by_the_trial(monkeypatch):
    find_sites = rebinding.find_sites
    monkeypatch.setattr(rebinding, "find_sites", lambda *args: find_sites(*args)[1:])
    assert compare(lambda x: x.sin() + x)["not rebound"] == "its results differed in a trial"


def test_a_borrowed_result_can_be_the_next_argument():
    def step(x):
        return (x + 1).roll(1, 0) * x.flip(1)

    fast, x = gr.graphed(step, outputs="borrowed", strict=True), sample()
    for _ in range(6):
        want = step(x)
        x = fast(x)
        assert torch.equal(x, want)
        x.tanh_()
    assert gr.report(fast).replays == 4


def test_a_borrowed_argument_survives_a_change_of_state():
    gain = [1.0]

    def step(x):
        return x.roll(1, 0) * gain[0] + 1

    fast, x = gr.graphed(step, outputs="borrowed", strict=True), sample()
    for call in range(12):
        gain[0] = 1.0 if call < 6 else 0.5
        want = step(x)
        x = fast(x)
        assert torch.equal(x, want)
    assert gr.report(fast).captures == 2


@pytest.mark.rewires
def test_ops_that_are_not_understood_keep_their_place():
    def spectral(x):
        return branches(x) + torch.fft.fft(x).real + branches(x + 1)

    assert "rewired" in compare(spectral)


def test_a_custom_op_is_never_launched_for_a_trial():
    @torch.library.custom_op("graphreplay_tests::shift", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    assert list(compare(lambda x: branches(shift(x)))) == ["launched as captured"]


def test_a_launch_ahead_of_the_guards_is_discarded_when_they_fail():
    model = nn.Linear(64, 64).cuda().requires_grad_(False)
    fast = gr.graphed(model, strict=True)
    for change in (lambda: None, lambda: setattr(model, "bias", None), lambda: model.weight.set_(sample(64, 64))):
        change()
        for _ in range(6):
            x = sample()
            torch.testing.assert_close(fast(x), model(x))
    assert all(each.early for each in executables(fast))
    assert gr.report(fast).captures == 3


def test_a_graph_that_loses_to_the_plain_call_is_not_used(monkeypatch):
    monkeypatch.setattr(speed_check, "_loses", lambda graphed, plain: True)
    fast, strict = gr.graphed(branches), gr.graphed(branches, strict=True)
    with pytest.warns(gr.FallbackWarning, match="a replay takes"):
        for _ in range(14):
            x = sample()
            assert torch.equal(fast(x), branches(x))
            assert torch.equal(strict(x), branches(x))
    report = gr.report(fast)
    assert ([reason.kind for reason in report.reasons], report.replays, report.graphs) == (["slower"], 5, [])
    assert gr.report(strict).replays == 12


def test_a_buffer_that_a_copy_node_uses_is_not_rebound():
    assert compare(lambda x: x.clone().sin())["rebound"] == "0 of 1 inputs, 1 of 1 results"


def test_a_missed_address_is_caught_where_the_result_would_hide_it(monkeypatch):
    find_sites = rebinding.find_sites
    monkeypatch.setattr(rebinding, "find_sites", lambda *args: find_sites(*args)[1:])
    assert compare(lambda x: x.sin() + x.cos() < 5)["not rebound"] == "its results differed in a trial"


def test_an_argmax_is_rebound():
    assert compare(lambda x: x.sin().argmax(1))["rebound"] == "1 of 1 inputs, 1 of 1 results"


def test_trials_touch_only_the_part_of_a_tensor_that_the_graph_writes(monkeypatch):
    rows, restore, restores = torch.zeros(2, 64, device="cuda"), TrialRunner.restore, []

    def restore_beside_another_writer(self):
        restores.append(rows[1].add_(1))
        restore(self)

    monkeypatch.setattr(TrialRunner, "restore", restore_beside_another_writer)
    fast = gr.graphed(lambda x: branches(x) + rows[0].add_(1), strict=True)
    for _ in range(6):
        fast(sample())
    assert restores and rows[:, 0].tolist() == [6, len(restores)]
    assert counts(fast) == (1, 4, 2)


def test_a_borrowed_result_that_starts_as_a_constant_can_be_the_next_argument():
    def step(x):
        total = torch.zeros(16, 64, device="cuda")
        return total.add_(x.sin() + 0 * torch.rand_like(x) + 1)

    fast, x = gr.graphed(step, outputs="borrowed", strict=True), sample()
    for _ in range(6):
        want = step(x)
        x = fast(x)
        assert torch.equal(x, want)
    assert gr.report(fast).replays == 4


def test_overlapping_arguments_stay_together_in_a_trial():
    def make():
        memory = sample(8, 64)
        return memory[0], memory, sample()

    assert "1 of 3 inputs" in compare(lambda row, whole, x: (whole[5], row.mul_(2) + x), make)["rebound"]
