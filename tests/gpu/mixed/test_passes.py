"""Graphs are rewired and rebound beside Triton's and CuPy's kernels, where it is known what those write."""

import pytest
import torch
from helpers.pytorch import executables

import graphreplay as gr

from .shared import as_tensor, one, tensor
from .triton_kernels import add, tl, triton

pytestmark = pytest.mark.gpu


@triton.jit
def multiply(out, a, b):
    at = tl.arange(0, 32)
    tl.store(out + at, tl.load(a + at) * tl.load(b + at))


@triton.jit
def add_in_a_loop(out, total, x, count):
    to = total
    for index in range(count):
        tl.store(to, tl.load(to) + tl.load(x + index))
        to += 1
    tl.store(out + tl.arange(0, 32), tl.load(x + tl.arange(0, 32)))


@triton.jit
def add_by_address(out, table, x):
    at = tl.arange(0, 32)
    total = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(total + at, tl.load(total + at) + 1)
    tl.store(out + at, tl.load(x + at))


def product(a, b):
    multiply[(1,)](out := torch.empty_like(a), a, b)
    return out


def replayed(twins, make_arguments=one):
    """The notes on its passes, and the arguments that it takes to be written."""
    twins.replays(make_arguments)
    twins.replays(make_arguments)
    (graph,), (executable,) = twins.report.graphs, executables(twins.fast)
    return dict(each.split(": ", 1) for each in graph.passes), executable.inputs.written


def test_independent_triton_kernels_are_rewired_and_rebound(pair):
    weight = torch.randn(32, 32, device="cuda")
    notes, written = replayed(pair(lambda x: product(product(x, weight @ x), product(x.sin() + 1, x))))
    assert "rewired" in notes and notes["rebound"] == "1 of 1 inputs, 1 of 1 results" and not written


def test_a_kernel_waits_for_the_readers_of_what_it_overwrites(pair):
    def step(x):
        y = x.cos()
        before = torch.stack([y] * 4096).cumsum(0)[-1] + y
        return add(y, x), before, x.sort().values

    assert "rewired" in replayed(pair(step))[0]


def test_only_the_argument_that_a_loop_writes_is_written_back(pair):
    def step(total, x):
        add_in_a_loop[(1,)](out := torch.empty_like(x), total, x, 20)
        return out

    notes, written = replayed(pair(step), lambda: (tensor(), tensor()))
    assert "rebound" in notes and written == {0}


def test_state_that_a_kernel_writes_gets_no_trial(twins):
    def build():
        total = torch.zeros(32, device="cuda")
        return lambda x: add(total, x) * 2, total

    notes, written = replayed(twins(build))
    assert "may write to its state" in notes["launched as captured"] and not written


def test_state_that_ops_write_is_put_back_after_the_trials(twins):
    def build():
        total = torch.zeros(32, device="cuda")
        return lambda x: product(total.add_(x), x), total

    assert "rebound" in replayed(twins(build))[0]


def test_a_write_through_a_table_of_addresses_happens_once(twins):
    def build():
        total = torch.zeros(32, device="cuda")
        table = torch.tensor([total.data_ptr()], device="cuda")
        return lambda x: (add_by_address[(1,)](out := torch.empty_like(x), table, x), out)[1], total

    notes, written = replayed(twins(build))
    assert "add_by_address" in notes["launched as captured"] and written == {0}


def test_three_libraries_are_rewired_and_rebound(pair):
    cp, weight = pytest.importorskip("cupy"), torch.randn(32, 32, device="cuda")

    def step(x):
        for _ in range(3):
            hidden = cp.asarray(weight @ x)
            x = product(as_tensor(cp.roll(hidden, 1) + cp.roll(hidden, -1) - hidden).tanh(), x)
        return x

    notes, written = replayed(pair(step))
    assert "rewired" in notes and notes["rebound"] == "1 of 1 inputs, 1 of 1 results" and not written


@pytest.mark.parametrize("writer", ["op", "cupy", "triton"])
def test_a_write_under_another_librarys_name_happens_once(twins, pair, writer):
    cp = pytest.importorskip("cupy")
    add_to = {
        "op": lambda array, x: as_tensor(array).add_(x),
        "cupy": lambda array, x: cp.add(array, cp.asarray(x), out=array),
        "triton": lambda array, x: add(as_tensor(array), x),
    }[writer]

    def build():
        total = torch.zeros(32, device="cuda")
        return lambda x: (add_to(cp.asarray(total), x), x * 2)[1], total

    assert "launched as captured" in replayed(twins(build))[0]
    in_place = pair(lambda total, x: (add_to(cp.asarray(total), x), x * 2)[1])
    assert replayed(in_place, lambda: (tensor(), tensor()))[1] == {0}


def test_a_borrowed_result_in_cupys_memory_can_come_back():
    cp = pytest.importorskip("cupy")

    def step(x):
        return as_tensor(cp.roll(cp.asarray(x), 1)).add_(x)

    fast = gr.graphed(step, outputs="borrowed", strict=True)
    got = wanted = tensor()
    for _ in range(8):
        got, wanted = fast(got), step(wanted)
        assert torch.equal(got, wanted)
    assert gr.report(fast).replays == 6


def test_a_result_that_is_only_the_start_of_a_temporary_is_copied(pair):
    notes, _ = replayed(pair(lambda x: torch.from_dlpack(product(x, x)[:8])))
    assert notes["rebound"] == "1 of 1 inputs, 0 of 1 results"


@triton.jit
def add_at_a_distance(out, x, distance):
    at = tl.arange(0, 32)
    tl.store(out + at, tl.load(x + at))
    total = out + tl.load(distance) + at
    tl.store(total, tl.load(total) + 1)


def test_a_write_at_a_distance_from_a_tensor_happens_once(twins):
    def build():
        total = torch.zeros(32, device="cuda")

        def step(x):
            out = torch.empty_like(x)
            add_at_a_distance[(1,)](out, x, torch.full((1,), (total.data_ptr() - out.data_ptr()) // 4, device="cuda"))
            return out

        return step, total

    assert "launched as captured" in replayed(twins(build))[0]


def test_the_passes_need_no_warm_up(pair):
    assert "rebound" in replayed(pair(lambda x: product(x, x) + 1, warmup=0))[0]
