"""A check of the padding runs no bad index, builds no plan for its shape, and is shared among buckets."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, counts
from helpers.outcomes import expect_fallbacks

import graphreplay as gr
from graphreplay.frameworks.torch.arrays import TorchArrays
from graphreplay.frameworks.torch.unplanned_attention import Float32Attention, PromptAttention
from graphreplay.function.padded.checks import Checks

LOOKUPS = {
    "embedding": lambda table, ids: F.embedding(ids, table),
    "index": lambda table, ids: table[:, ids].t(),
    "index_select": lambda table, ids: table.index_select(0, ids),
    "gather": lambda table, ids: table[0].gather(0, ids),
    "take": lambda table, ids: table[0].take(ids),
    "scatter_add": lambda table, ids: table[0].scatter_add(0, ids, ids * 1.0)[:1].expand(len(ids)),
    "nll_loss_forward": lambda table, ids: F.nll_loss(table[:1].expand(len(ids), -1), ids, reduction="none"),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_fill_that_is_out_of_range_is_found_on_the_host(graphed, rand, name):
    table, function = rand(6, 6), LOOKUPS[name]
    fast = graphed(function, buckets=gr.Buckets({"n": (8,)}, {"ids": "n"}, "n ...", {"ids": 6}))
    with expect_fallbacks("padding"):
        for _ in range(5):
            ids = rand(5, 6).argmax(1)
            assert_same(fast(table, ids), function(table, ids))
    assert f"{name} got the index 6 for a size of 6" in gr.report(fast).reasons[0].message


@pytest.mark.parametrize("kind", ["plain", "boolean", "additive", "grouped", "autocast"])
def test_attention_in_float32_is_the_same_attention(device, rand, kind):
    dtype = torch.float32 if kind == "autocast" else torch.bfloat16
    query, key, value = (rand(2, 2 if at and kind == "grouped" else 4, 5, 8).to(dtype) for at in range(3))
    options = {
        "boolean": {"attn_mask": (rand(5, 5) > 0).fill_diagonal_(True)},
        "additive": {"attn_mask": rand(5, 5).to(dtype), "scale": 0.5},
        "grouped": {"enable_gqa": True, "is_causal": True},
    }.get(kind, {})
    with torch.autocast(device, torch.bfloat16, enabled=kind == "autocast"):
        want = F.scaled_dot_product_attention(query, key, value, **options)
        with Float32Attention():
            got = F.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(got, want, rtol=3e-2, atol=3e-2)
    if kind == "plain":
        assert torch.equal(got, F.scaled_dot_product_attention(query.float(), key.float(), value.float()).to(dtype))


@pytest.mark.parametrize("mode", [Float32Attention, PromptAttention])
def test_compiled_attention_is_left_as_it_is(rand, mode):
    x = rand(2, 2, 8, 8).bfloat16()
    compiled = torch.compile(lambda x: F.scaled_dot_product_attention(x, x, x), backend="eager", fullgraph=True)
    with torch.no_grad(), mode():
        got = compiled(x)
    torch.testing.assert_close(got, F.scaled_dot_product_attention(x, x, x), rtol=3e-2, atol=3e-2)


def test_a_check_under_that_mode_passes_and_leaves_inner_functions_alone(graphed, rand, monkeypatch):
    monkeypatch.setattr(TorchArrays, "without_plans", staticmethod(lambda program: Float32Attention()))
    inner = graphed(lambda x: F.scaled_dot_product_attention(x, x, x))
    fast = graphed(lambda x: inner(x) * 2, buckets=gr.Buckets({"n": (4,)}, {"x": "n ..."}, "n ..."))
    F.scaled_dot_product_attention(*[rand(3, 2, 8, 8).bfloat16()] * 3)  # a process's first one may change a setting
    for _ in range(8):
        x = rand(3, 2, 8, 8).bfloat16()
        torch.testing.assert_close(fast(x), F.scaled_dot_product_attention(x, x, x) * 2, rtol=5e-2, atol=5e-2)
    assert counts(fast) == (1, 6, 2)


def test_buckets_share_their_later_checks(graphed, rand, monkeypatch):
    passed, note_pass = [], Checks.note_pass
    monkeypatch.setattr(Checks, "note_pass", lambda *args: passed.append(note_pass(*args)))
    fast = graphed(lambda x: x * 2, buckets=gr.Buckets({"n": range(4, 33, 4)}, {"x": "n"}, "n"))
    gr.precapture(fast, [(rand(32),)])
    for number in range(160):
        x = rand(4 * (number % 8) + 3)
        assert_same(fast(x), x * 2)
    assert counts(fast) == (8, 160, 0) and 8 < len(passed) <= 12


def test_a_late_failure_has_the_other_buckets_checked_again(graphed, rand):
    def function(x):
        return x + x.relu().mean()

    fast = graphed(function, buckets=gr.Buckets({"n": (4, 8, 64)}, {"x": "n"}, "n"))
    for number in range(30):
        fast(-rand((3, 7)[number % 2]).abs())
    with expect_fallbacks("padding"):
        for size in (60, 60, 60, 3, 7):
            x = rand(size).abs()
            assert_same(fast(x), function(x))
