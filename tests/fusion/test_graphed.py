"""Fusion as users meet it. Rehearsal plans the same groups as the GPU, and runs their ops."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import CALLS
from helpers.pytorch import executables
from torch import nn

import graphreplay as gr
from fusion.running import Compiled
from graphreplay.ir.program import Fused, walk


def kernel_counts(graph):
    """Before and after."""
    (found,) = filter(None, (re.fullmatch(r"fused: (\d+) kernels became (\d+)", note) for note in graph.passes))
    assert not any(note.startswith("not fused") for note in graph.passes), graph.passes
    return int(found[1]), int(found[2])


def replayed(both, calls=CALLS):
    """The latest graph, once its replays have given the plain call's bits."""
    both.tolerance = 0
    both.replays(calls=calls)
    return both.report.graphs[-1]


def groups_of(fast):
    return [x for executable in executables(fast) for x in walk(executable.program.body) if isinstance(x, Fused)]


@pytest.fixture
def fused(pair, rand):
    """`fused(function, *shapes)`: its kernel counts."""

    def check(function, *shapes, dtype=torch.float32):
        return kernel_counts(replayed(pair(function, make=lambda: [rand(*each).to(dtype) for each in shapes])))

    return check


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_rotary_embedding_of_two_tensors_is_one_kernel(fused, dtype):
    def rotated(x, angles):
        return x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()

    def both(queries, keys, angles):
        return rotated(queries.transpose(0, 1), angles), rotated(keys, angles)

    assert fused(both, (5, 6, 16), (2, 5, 16), (5, 16), dtype=dtype)[1] == 1


def test_a_norm_with_its_residual_is_one_kernel(fused):
    def block(x, update, weight):
        x = x + update
        wide = x.float()
        return x, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    assert fused(block, (8, 576), (8, 576), (576,), dtype=torch.float16) == (9, 1)


def test_an_op_without_a_rule_stays_between_two_groups(fused):
    before, after = fused(lambda x: ((x * 2).sin().cumsum(1) + 1).cos(), (4, 8))
    assert before - after == 2


def test_an_argument_is_read_before_it_is_overwritten(fused):
    def step(x):
        shifted = x.roll(1, 0) * 2
        x.mul_(3).add_(1)
        return shifted + x

    assert fused(step, (300, 8))[1] < 5


def test_dead_and_repeated_ops_go(pair, rand):
    def step(x):
        (x @ x).relu()
        return x.softmax(0).sin() + x.softmax(0).sin()

    replayed(both := pair(step, make=lambda: [rand(8, 8)]))
    (executable,) = executables(both.fast)
    assert [each.name for each in executable.program.body] == ["_softmax", "sin+add"]


def test_equal_ops_whose_results_are_returned_or_written_stay_apart(pair, rand):
    def step(x):
        first, second, third = x.sin(), x.sin(), x.sin()
        x.add_(1)
        return first, second, third.mul_(2) + x.sin()

    replayed(both := pair(step, make=lambda: [rand(4)]))
    first, second, _ = both.fast(rand(4))
    assert first.data_ptr() != second.data_ptr()


def test_a_product_is_not_taken_for_one_under_another_precision(pair, rand):
    def step(x):
        exact, setting = x @ x, torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        coarse = x @ x
        torch.set_float32_matmul_precision(setting)
        return (exact - coarse).abs()

    kernel_counts(replayed(both := pair(step, make=lambda: [rand(64, 64)])))
    assert [each.name for each in executables(both.fast)[0].program.body] == ["mm", "mm", "sub+abs"]


def test_a_dead_op_still_draws_its_random_numbers(fused):
    def step(x):
        torch.rand_like(x)
        return (x + torch.rand_like(x)).sin()

    assert fused(step, (64,)) == (4, 3)


def test_two_names_for_one_memory_keep_their_order(pair, rand):
    first = rand(16)
    second = torch.from_dlpack(first[4:])

    def step(x):
        first.copy_(x * 2 + 1)
        return second.sin().cos()

    kernel_counts(replayed(pair(step, make=lambda: [rand(16)])))


def test_each_piece_and_each_body_is_fused(pair, rand):
    def step(x):
        y = (x * 2).sin()
        if (y.abs() < 2).all():
            y = gr.cond(y.sum() > 0, lambda y: (y + 1).cos(), lambda y: (y - 1).tanh(), y)
        return (y * 3).exp()

    kernel_counts(replayed(both := pair(step, make=lambda: [rand(8).abs() / 9])))
    assert {"mul+sin+abs+lt", "mul+exp"} < (names := {each.name for each in groups_of(both.fast)})
    assert any("cos" in each for each in names) and any("tanh" in each for each in names)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_training_step_with_an_unfused_optimizer(twins, rand, device, foreach, autocast):
    def build():
        model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
        adam = {"capturable": True} if device == "cuda" else {}
        kind = torch.optim.AdamW if adam else lambda *a, **k: torch.optim.SGD(*a, momentum=0.9, weight_decay=0.1, **k)
        optimizer = kind(model.parameters(), lr=0.01, foreach=foreach, **adam)

        def step(x):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, list(model.parameters())

    before, after = kernel_counts(replayed(both := twins(build, make=lambda: [rand(32, 8)]), calls=12))
    assert after < before - 5 and any(op.is_in_backward for group in groups_of(both.fast) for op in group.ops)


def test_each_bucket_is_fused(graphed, rand):
    def step(x):
        return F.silu(x) * 2

    fast, lengths = (
        graphed(step, buckets=gr.Buckets({"rows": [4, 8]}, {"x": "rows ..."}, "rows ...")),
        iter([3, 7] * CALLS),
    )
    for length in lengths:
        torch.testing.assert_close(fast(x := rand(length, 5)), step(x))
    assert [kernel_counts(each) for each in gr.report(fast).graphs] == [(2, 1), (2, 1)]


@pytest.mark.parametrize("bad", [-1, 8, 1 << 40])
def test_an_index_out_of_range_fails_though_its_row_is_not_used(bad):
    compiled = Compiled(lambda rows, x: [F.embedding(rows, x)[0] * 2], torch.tensor([1, 2]), torch.randn(8, 3))
    assert torch.equal(compiled.run()[0], compiled.expected[0])
    with pytest.raises(IndexError, match="a fused kernel"):
        compiled.run(lambda tensors: tensors[0][1].fill_(bad))


def test_the_page_shows_a_fused_kernel_with_its_lines_and_its_code(pair, rand):
    def step(x):
        waves = x.sin()  # <b>
        return waves.exp()

    replayed(both := pair(step, make=lambda: [rand(4)]))
    page, line = both.report.to_html(), step.__code__.co_firstlineno
    assert '<b><a href="#f1">sin+exp</a></b>' in page and "fused: 2 kernels became 1" in page
    assert f"<td>sin</td><td>test_graphed.py:{line + 1}</td><td><code>waves = x.sin()  # &lt;b&gt;</code>" in page
    assert f"<td>exp</td><td>test_graphed.py:{line + 2}</td>" in page and "cast&lt;float32&gt;(sin(" in page
    assert "{\n  using I = int32;\n" in page
