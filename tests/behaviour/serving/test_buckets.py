"""Varying sizes share a few graphs, where padding is seen to change nothing."""

import collections
import copy
import random
from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same, counts, falls_back, kinds
from helpers.pytorch import network, trainable
from torch import nn

import graphreplay as gr

ROWS = gr.Buckets({"batch": (4, 8)}, {"x": "batch ..."}, "batch ...")
GRID = {"batch": (2, 4), "seq": (4, 16)}
Pair = collections.namedtuple("Pair", "rows total")


def test_many_sizes_share_a_few_graphs(pair, rand):
    def softmax(x, *, mask):
        return x.masked_fill(mask == 7, -torch.inf).softmax(1)

    buckets = gr.Buckets(GRID, {"x": "batch seq _", "mask": "batch seq _"}, "batch seq _", {"mask": 7})
    both, sizes = pair(softmax, buckets=buckets), random.Random(0)
    for _ in range(60):
        shape = sizes.randint(1, 4), sizes.randint(1, 16), 3
        both.call(lambda shape=shape: {"x": rand(*shape), "mask": rand(*shape).gt(9).long()})
    assert counts(both.fast) == (4, 52, 8)


def test_padding_is_refilled_on_every_call(pair, rand):
    both = pair(lambda x: x.sum(0), buckets=gr.Buckets({"n": (8,)}, {"x": "n _"}, None))
    for rows in (8, 7, 8, 2, 8, 1, 5) * 2:
        both.call(lambda rows=rows: (rand(rows, 4),))
    assert counts(both.fast) == (1, 12, 2)


@pytest.mark.parametrize(
    ("function", "outputs"),
    [
        (lambda x: (x * 2, x.sum(0), 3), ("batch _", None, None)),
        (lambda x: {"rows": [x + 1, x.t().cos().t()], "total": x.sum()}, {"rows": "batch ..."}),
        (lambda x: Pair(x.t() + 1, x.sum()), {"rows": "... batch"}),
        (lambda x: [x, x * 2, None, "text"], "batch _"),
    ],
)
def test_specs_are_shaped_like_the_result(graphed, rand, function, outputs):
    fast = graphed(function, buckets=gr.Buckets({"batch": (8,)}, {"x": "batch _"}, outputs))
    for rows in range(1, 9):
        x = rand(rows, 4)
        got, want = fast(x), function(x)
        torch.testing.assert_close(got[:2] if type(got) is list else got, want[:2] if type(got) is list else want)
    assert counts(fast) == (1, 6, 2)


@pytest.mark.parametrize("container", [dict, collections.UserDict])
def test_arrays_inside_an_argument(pair, rand, container):
    buckets = gr.Buckets({"n": (8,)}, {"batch": {"x": "n _", "gain": "n"}}, "_", {"batch": {"x": 1.0, "gain": 1.0}})
    both = pair(lambda batch: (batch["x"] * batch["gain"][:, None]).prod(0) + batch["bias"], buckets=buckets)
    for rows in range(1, 9):
        both.call(lambda rows=rows: (container(x=rand(rows, 4), gain=rand(rows), bias=rand(4)),))
    assert counts(both.fast) == (1, 6, 2)


def test_a_hugging_face_model(graphed, device, rand):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(**sizes, vocab_size=9)).to(device).eval()
    inputs = dict.fromkeys(("input_ids", "attention_mask"), "batch seq")
    outputs = {"last_hidden_state": "batch seq _", "pooler_output": "batch _"}
    fast = graphed(model, buckets=gr.Buckets({"batch": (4,), "seq": (16,)}, inputs, outputs))
    with torch.inference_mode():
        model(rand(1, 2, 9).argmax(-1))  # a process's first attention op may change a setting
        for length in range(5, 17):
            ids = rand(1 + length % 4, length, 9).argmax(-1)
            got, want = (each(ids, attention_mask=torch.ones_like(ids)) for each in (fast, model))
            assert_same(got, want, tolerance=1e-4)
            assert got.last_hidden_state is got["last_hidden_state"]
    assert counts(fast) == (1, 10, 2)


def test_above_the_largest_bucket_it_runs_plainly(pair, rand):
    both = pair(lambda x: x * 2, buckets=ROWS)
    reason = both.falls_back("beyond_buckets", lambda: (rand(9, 4),), blamed=False)
    assert "'batch' is 9 in x" in reason.message
    both.call(lambda: (rand(0, 4),))
    both.replays(lambda: (rand(7, 4),))


@pytest.mark.parametrize("scale", [1.0, 1e-6])
def test_a_mean_over_the_batch_is_refused(pair, rand, scale):
    both = pair(lambda x: (x - x.mean(0)) * scale, buckets=ROWS, tolerance=0)
    assert "'batch' from 3 to 4 changes the result" in both.falls_back("padding", blamed=False).message
    both.replays(lambda: (rand(4, 4),))


def test_each_dimension_is_checked_when_it_is_first_padded(pair, rand):
    both = pair(lambda x: x.softmax(1), buckets=gr.Buckets(GRID, {"x": "batch seq"}, "batch seq"))
    both.replays(lambda: (rand(3, 4),))
    assert "'seq'" in both.falls_back("padding", lambda: (rand(3, 3),), blamed=False).message


def test_much_more_padding_is_checked_again(pair, rand):
    buckets = gr.Buckets({"n": (1 << 16,)}, {"x": "n"}, None)
    both = pair(lambda x: x.abs().mean(), buckets=buckets, tolerance=1e-4)
    both.replays(lambda: (rand((1 << 16) - 1),))
    both.falls_back("padding", lambda: (rand(1 << 15),), blamed=False)


def test_a_new_state_is_checked_anew(twins, device):
    buckets = gr.Buckets({"batch": (8,)}, {"input": "batch _"}, "batch _")
    both = twins(lambda: (model := network(device, nn.BatchNorm1d(4)).eval(), model), buckets=buckets)
    both.replays()
    both.change(nn.Module.train)
    both.falls_back("padding", blamed=False)


def test_writes_happen_once_and_reach_the_true_arguments(twins, device, rand):
    def build():
        state = SimpleNamespace(total=torch.zeros(4, device=device), last=None)

        def step(x):
            state.total.add_(x.mul_(2).sum(0))
            state.last = state.total * 1
            return x

        return step, state

    both = twins(build, buckets=ROWS)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            for rows in (1, 2, 3, 4) * 3:
                result, (x,) = both.call(lambda rows=rows: (rand(rows, 4),))
                assert result is x
    assert both.report.replays > 12 and not kinds(both.fast)


def test_padding_that_reaches_the_state_is_refused(twins, device):
    def build():
        count = torch.zeros((), device=device)
        return (lambda x: (count.add_(len(x)), x * 2)[1]), count

    assert "writes in place" in twins(build, buckets=ROWS).falls_back("padding", blamed=False).message


def test_random_numbers_that_depend_on_the_shape_are_refused(pair):
    both = pair(lambda x: x + torch.rand(4, len(x), device=x.device).t(), buckets=ROWS)
    assert "random numbers" in both.falls_back("padding", blamed=False).message


def test_an_effect_that_cannot_be_undone_happens_once(graphed, rand, capsys):
    fast = graphed(lambda x: print("call") or x + 1, buckets=ROWS)
    with falls_back(fast, "io", blamed=False):
        for _ in range(CALLS):
            fast(rand())
    assert capsys.readouterr().out == "call\n" * CALLS


def test_a_body_that_rejects_the_padding_runs_plainly(pair):
    assert (
        "with padding it raises"
        in pair(lambda x: x.view(3, 4) + 1, buckets=ROWS).falls_back("padding", blamed=False).message
    )


def test_gradients_pass_through_the_padding(graphed, device, rand):
    model = trainable(device)
    fast = graphed(lambda x: model(x), buckets=ROWS)
    for rows in (1, 2, 3) * 3:
        x = rand(rows, 4).requires_grad_()
        got, want = (torch.autograd.grad(each(x).square().sum(), [x, *model.parameters()]) for each in (fast, model))
        torch.testing.assert_close(got, want)
    assert gr.report(fast).graphs[0].backward_replays == 7


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ({"x": "batch _ seq"}, None, r"describe x as 'batch _ seq'.*no dimension for 'seq'"),
        ({"x": "batch"}, None, r"describe x as 'batch'.*a dimension 1 as well"),
        ({"x": "batch _", "y": "_ batch"}, None, "'batch' is 3 in x, but 4 in y"),
        ({"n": "batch"}, None, "argument n, but it is a int"),
        ({"x": ("batch _",)}, None, "describe x as a tuple"),
        ({"x": "batch _"}, "_ seq", "dimension 1 of the result 'seq'"),
    ],
)
def test_a_spec_that_does_not_fit_is_named(graphed, rand, inputs, outputs, message):
    fast = graphed(lambda x, y, n: x + 1, buckets=gr.Buckets(GRID, inputs, outputs))
    with pytest.raises(gr.InputError, match=message):
        for _ in range(3):
            fast(rand(), rand(), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({}, {"x": "n"}, None), "sizes must be a dict"),
        (({"n": (0, 4)}, {"x": "n"}, None), "sizes of 'n'"),
        (({"n": (4,)}, {"x": "n width"}, None), r"inputs\['x'\] names the dimension 'width'"),
        (({"n": (4,)}, {"x": "n"}, "... n ..."), "outputs has ... more than once"),
        (({"n": (4,)}, {"x": "n"}, None, {"y": 1}), "fill names 'y'"),
        (({"n": (4,)}, {"x": "n"}, None, {"x": "pad"}), "must be a number"),
        (({"n": (4,)}, {"ids": "n"}, None), "buckets names the argument 'ids'"),
    ],
)
def test_bad_buckets_raise_at_once(arguments, message):
    with pytest.raises(gr.InputError, match=message):
        gr.graphed(lambda x: x, buckets=gr.Buckets(*arguments))


def test_a_copy_of_the_wrapper_keeps_its_buckets(graphed, device, rand):
    fast = copy.deepcopy(
        graphed(network(device), buckets=gr.Buckets({"n": (8,)}, {"input": "n _"}, "n _"), pool=gr.Pool())
    )
    assert gr.check(fast, [(rand(rows, 4),) for rows in (3, 5)]).captures == 1


@pytest.mark.falls_back("changing_signature")
def test_the_proposed_buckets_work(graphed, rand):
    def function(ids, batch):
        return ids.cos() * batch["mask"]

    def calls(fast):
        for number in range(40):
            shape = 1 + number % 5, 20 + number, 3
            assert fast(rand(*shape), {"mask": rand(*shape)}).shape == shape
        return gr.report(fast)

    (reason,) = calls(graphed(function)).reasons
    proposed = eval(reason.fix.partition("buckets=")[2].removesuffix("."))
    assert calls(graphed(function, buckets=proposed)).replays > 20


def test_mask_values_do_not_widen_the_tolerance(pair):
    def scores(x):
        return torch.cat([x - x.mean(0), x.new_full((len(x), 12), -1e9)], 1)

    pair(scores, buckets=ROWS).falls_back("padding", blamed=False)


def test_a_size_of_one_has_its_own_check(pair, rand):
    both = pair(lambda x: x.squeeze().sum(0), buckets=gr.Buckets({"n": (4,)}, {"x": "n _"}, None))
    both.replays(lambda: (rand(2, 4),))
    both.falls_back("padding", lambda: (rand(1, 4),), blamed=False)


def test_an_effect_that_only_the_unpadded_call_has(twins, rand):
    def build():
        small = []
        return (lambda x: (len(x) < 4 and small.append(1)) or x * 2), small

    both = twins(build, buckets=ROWS)
    both.replays(lambda: (rand(4, 4),))
    both.falls_back("padding", calls=2, blamed=False)


def test_a_borrowed_result_can_be_fed_back(graphed, rand):
    buckets = gr.Buckets({"n": (8,)}, {"x": "n _"}, None)
    fast, total = graphed(lambda x, h: h + x.sum(0), buckets=buckets, outputs="borrowed"), rand(4)
    want = total.clone()
    for rows in (7, 7, 7, 7, 2, 1, 7):
        x = rand(rows, 4)
        total, want = fast(x, total), want + x.sum(0)
        assert_same(total, want)
    assert counts(fast) == (1, 5, 2)


def test_a_padded_argument_on_memory_that_the_call_writes(graphed, device, rand):
    table = torch.zeros(8, 4, device=device)

    def step(x):
        table.add_(1)
        return x * 2

    fast = graphed(step, buckets=ROWS)
    for _ in range(4):
        fast(rand())
    with falls_back(fast, "padding", blamed=False):
        assert fast(table[:3]).unique().tolist() == [10]
    assert counts(fast) == (1, 2, 3)


def test_a_checked_call_that_raises_has_its_effects_once(graphed, device):
    total = torch.zeros((), device=device)

    def step(x):
        total.add_(1)
        return x + x[2]

    fast = graphed(step, buckets=ROWS)
    for _ in range(3):
        fast(torch.ones(4, 4, device=device))
    with pytest.raises(IndexError):
        fast(torch.ones(2, 4, device=device))
    assert fast(torch.ones(3, 4, device=device)).shape == (3, 4)
    assert (total.item(), counts(fast)) == (5, (1, 2, 3))


def test_channels_last_is_kept(pair, rand):
    both = pair(lambda x: x.relu(), buckets=ROWS)
    both.replays(lambda: (rand(3, 2, 2, 2).contiguous(memory_format=torch.channels_last),))


def test_a_fill_that_the_dtype_cannot_hold(graphed, device):
    fast = graphed(lambda x: x + 1, buckets=gr.Buckets({"n": (4,)}, {"x": "n"}, "n", {"x": 1000}))
    with pytest.raises(gr.InputError, match="cannot pad x with 1000"):
        fast(torch.ones(3, dtype=torch.int8, device=device))


def test_many_buckets_are_no_changing_signature(graphed, rand):
    fast = graphed(torch.sin, buckets=gr.Buckets({"n": range(2, 62, 2)}, {"input": "n"}, "n"))
    for size in range(1, 60, 2):
        fast(input=rand(size))
    assert not kinds(fast)


def test_the_replay_phase_refuses_a_size_beyond_the_buckets(graphed, rand):
    fast = graphed(lambda x: x * 2, buckets=ROWS)
    with gr.phase("replay"), pytest.raises(gr.CaptureError, match="above its largest bucket"):
        fast(rand(9, 4))
