"""What becomes of fusion when a kernel is wrong or cannot be compiled, and beside kernels that are no ops."""

import subprocess
import sys

import pytest
import torch
from helpers import Twins, counts

import graphreplay as gr
from fusion.test_graphed import groups_of, kernel_counts
from graphreplay.driver import nvrtc
from graphreplay.frameworks.torch.cuda import fused
from graphreplay.frameworks.torch.fusion.pointwise import Formula
from graphreplay.frameworks.torch.fusion.rules import RULES
from graphreplay.passes.fusion import grouping
from graphreplay.tuning import TUNING

pytestmark = pytest.mark.gpu


def replayed(function, shape=(64, 64)):
    both = Twins.of(function, lambda: [torch.randn(shape, device="cuda")], device="cuda")
    both.replays()
    return both.fast, both.report.graphs[0]


def test_a_wrong_rule_costs_only_its_group_though_a_gate_hides_it(monkeypatch):
    monkeypatch.setitem(RULES, "cos", Formula("cos({self}) * M(1.0000001)"))
    gate = torch.zeros(64, device="cuda")
    fast, graph = replayed(lambda x: ((x.cos() * gate + x).cumsum(0) * 2).sin())
    assert "not fused: 1 of 2 groups, such as cos+mul+add, because its bits differed in a trial" in graph.passes
    assert [each.name for each in groups_of(fast)] == ["mul+sin"]


def test_a_last_bit_that_a_comparison_hides_is_caught(monkeypatch):
    monkeypatch.setattr(fused, "_proved", set())
    monkeypatch.setitem(RULES, "mul", Formula("{self} * {other} * M(1.0000001)"))
    assert "not fused: its bits differed in a trial" in replayed(lambda x: x * 3 > 0)[1].passes


def test_a_wrong_plan_is_caught_by_the_whole_graph(monkeypatch):
    conflicts = grouping._Pending.conflicts
    monkeypatch.setattr(
        grouping._Pending, "conflicts", lambda self, x: set() if x.name == "cumsum_" else conflicts(self, x)
    )

    def step(x):
        before = (x * 2).sin()
        return before + x.cumsum_(0)

    assert "not fused: its results differed in a trial" in replayed(step)[1].passes


def test_a_slower_graph_is_given_up(monkeypatch):
    monkeypatch.setattr(TUNING, "fusion_margin", 0)
    assert "not fused: the unfused graph was as fast" in replayed(lambda x: (x * 2).sin())[1].passes


@pytest.mark.parametrize("fault", ["missing", "refuses"])
def test_without_nvrtc_the_unfused_graph_replays(monkeypatch, fault):
    nvrtc.compile_to_cubin.cache_clear()
    fused._function.cache_clear()
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    else:
        monkeypatch.setitem(RULES, "sin", Formula("no_such_function({self})"))
    _, graph = replayed(lambda x: (x * 2).sin())
    assert graph.nodes == 2 and graph.passes[0].startswith("not fused: NVRTC"), graph.passes


@pytest.mark.rewires
def test_a_fused_graph_is_rewired_and_rebound():
    weights = [torch.randn(64, 64, device="cuda") for _ in range(3)]
    _, graph = replayed(lambda x: sum((((x * 2).sin() @ each).cos() + 1) @ each for each in weights))
    assert kernel_counts(graph) and any(note.startswith("rewired") for note in graph.passes)
    assert "rebound: 1 of 1 inputs, 1 of 1 results" in graph.passes


def test_ops_around_a_triton_launch_are_fused():
    from gpu.mixed.triton_kernels import add

    fast, graph = replayed(lambda x: (add((x * 2).sin(), (x + 1).cos()) * 3).exp(), (32,))
    assert kernel_counts(graph) == (7, 3) and counts(fast)[0] == 1


def test_ops_around_a_custom_op_are_fused():
    @torch.library.custom_op("fusion_test::running_total", mutates_args=())
    def running_total(x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(1)

    before, after = kernel_counts(replayed(lambda x: (running_total((x * 2).sin()) * 3).exp_())[1])
    assert before - after == 2


def test_more_elements_than_32_bits_can_count():
    def step(x):
        return ((x + 1) * 3).flip(0)

    fast, x = gr.graphed(step, strict=True), torch.empty((1 << 32) + 4096, dtype=torch.uint8, device="cuda")
    if torch.cuda.mem_get_info()[0] < 12 * x.nbytes:
        pytest.skip("needs 48 GiB")
    for _ in range(4):
        assert torch.equal(fast(x.random_()), step(x))
    assert kernel_counts(gr.report(fast).graphs[0])[1] == 1 and counts(fast)[1] == 2
    gr.release(fast)
    del x
    torch.cuda.empty_cache()


_BAD_INDEX = """
import torch, graphreplay as gr
from graphreplay.tuning import TUNING, UNTIMED
vars(TUNING).update(UNTIMED)
table = torch.randn(8, 4, device="cuda")
fast = gr.graphed(lambda rows: table[rows][0] * 2, strict=True)
for _ in range(4):
    fast(torch.randint(8, (3,), device="cuda"))
print(gr.report(fast).graphs[0].passes, flush=True)
fast(torch.tensor([0, 1 << 40, 1], device="cuda"))
torch.cuda.synchronize()
"""


def test_an_index_out_of_range_stops_the_device_as_it_does_plainly():
    run = subprocess.run([sys.executable, "-c", _BAD_INDEX], capture_output=True, text=True)
    assert "'fused: " in run.stdout and "device-side assert" in run.stderr, run
