"""`buckets="auto"` learns what to pad, and leaves unpadded what it would get wrong."""

import collections
import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, counts
from helpers.outcomes import expect_fallbacks
from torch import nn

import graphreplay as gr
from graphreplay.function.padded import checks


def shapes(count, most=(4, 16), seed=0):
    sizes = random.Random(seed)
    return [tuple(sizes.randint(1, each) for each in most) for _ in range(count)]


def serve(fast, plain, calls):
    """Each call must agree. Returns how many replayed."""
    before = counts(fast)[1]
    for arguments in calls:
        assert_same(fast(*arguments), plain(*arguments), tolerance=1e-4)
    return counts(fast)[1] - before


def pasted(fast):
    (line,) = [each for each in str(gr.report(fast)).splitlines() if each.startswith("  buckets=")]
    return eval(f"dict({line})", {"gr": gr})


def masked_mean(x, mask):
    weighted = x.tanh() * mask[..., None]
    return {"tokens": weighted, "pooled": weighted.sum(1) / mask.sum(1, keepdim=True).clamp(min=1), "sum": x.sum()}


@pytest.fixture
def masked(rand):
    return lambda sizes: [(rand(*shape, 3), rand(*shape).gt(-1).float()) for shape in sizes]


def test_it_learns_the_dimensions_and_prints_buckets_that_work(graphed, masked):
    fast = graphed(masked_mean, buckets="auto")
    assert serve(fast, masked_mean, masked(shapes(80))) > 60
    report = gr.report(fast)
    (text,) = report.buckets
    specs = {"x": "batch seq _", "mask": "batch seq"}, {"tokens": "batch seq _", "pooled": "batch _"}
    assert "{!r}, {!r}".format(*specs) in text and report.captures <= 6
    assert "gr.Buckets({" in report.to_html() and "gr.Buckets({" in report._repr_html_()
    assert serve(graphed(masked_mean, **pasted(fast)), masked_mean, masked(shapes(40, seed=1))) > 25


def test_one_shape_is_not_padded(pair, rand):
    both = pair(lambda x: x - x.mean(0), buckets="auto")
    both.replays(lambda: (rand(5, 3),))
    assert not both.report.buckets and "(5, 3)" in both.report.graphs[0].signature


def test_the_usual_size_keeps_its_graph_when_a_short_batch_comes(graphed, rand):
    fast = graphed(lambda x: x.cos(), buckets="auto")
    assert serve(fast, torch.cos, [(rand(rows, 3),) for rows in ([12] * 6 + [5]) * 3]) == 18
    assert counts(fast)[0] == 1 and "{'batch': (12,)}" in gr.report(fast).buckets[0]


def test_sizes_that_coincide_at_first_are_told_apart(graphed, rand):
    def function(x):
        return x.sum(1), x.sum(0), x.t().contiguous()

    fast = graphed(function, buckets="auto")
    assert serve(fast, function, [(rand(n, n),) for n in (5, 6, 7, 5, 6, 7)]) > 0
    assert serve(fast, function, [(rand(4 + a, 4 + b),) for a, b in shapes(20, (4, 4))]) > 15
    assert "{0: 'batch', 1: 'seq', 2: 'seq batch'}" in gr.report(fast).buckets[0]


def test_a_result_with_the_size_of_the_bucket_is_not_cut(graphed, rand):
    def function(x):
        return x.sum(0), x * 2

    assert serve(graphed(function, buckets="auto"), function, [(rand(5 + n % 3, 8),) for n in range(12)]) > 6


MISLEADING = {
    "a mean over the length": lambda x: x.mean(1),
    "the last position, as with left padding": lambda x: x[:, -1] * 2,
    "a division by the length": lambda x: x / x.shape[1],
    "a branch on one length": lambda x: x * 3 if x.shape[1] == 11 else x * 2,
    "a threshold on the length": lambda x: x * 3 if x.shape[1] < 3 else x * 2,
    "the length as a result": lambda x: (x * 2, x.shape[1]),
    "a result that is half as long": lambda x: x[:, ::2] * 2,
    "a result that follows the length only so far": lambda x: x[:, :10] * 2,
    "a reversal": lambda x: x.flip(1),
    "a structure that follows the length": lambda x: list((x * 2).split(6, 1)),
}


@pytest.mark.parametrize("name", MISLEADING)
def test_a_length_that_cannot_be_padded_stays_as_it_is(graphed, rand, name):
    function = MISLEADING[name]
    fast = graphed(function, buckets="auto")
    with expect_fallbacks("padding"):
        serve(fast, function, [(rand(*shape),) for shape in shapes(70, (4, 12))])
        assert serve(fast, function, [(rand(3, 11),) for _ in range(8)]) >= 3
    report = gr.report(fast)
    assert "seq" not in "".join(report.buckets)
    assert any("'seq'" in each.message and "pad_to_multiple_of" in each.fix for each in report.reasons), report


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 3 if x.shape[0] == x.shape[1] == 11 else x * 2,
        lambda x: x * 3 if x.shape[0] == x.shape[1] < 16 else x * 2,
        lambda x: x * 3 if x.numel() < 100 else x * 2,
    ],
    ids=["one shape", "equal sizes", "a threshold on both"],
)
def test_code_that_reads_two_sizes(graphed, rand, function):
    fast = graphed(function, buckets="auto")
    usual = [(9, 15), (15, 9), (10, 14), (14, 10), (11, 13), (13, 11), (12, 13), (13, 12)] * 3
    assert serve(fast, function, [(rand(*shape),) for shape in usual]) > 15
    with expect_fallbacks("padding"):
        serve(fast, function, [(rand(11, 11),), (rand(9, 10),)])


@pytest.mark.parametrize(
    ("shape", "is_checked"), [((12, 14), False), ((11, 11), True), ((9, 10), True), ((13, 9), True)]
)
def test_after_many_shapes_only_telling_ones_are_checked(graphed, rand, monkeypatch, shape, is_checked):
    monkeypatch.setattr(checks, "_SHAPES_CHECKED", 4)
    fast = graphed(lambda x: x * 2, buckets="auto")
    usual = [(9, 15), (15, 10), (10, 14), (14, 10), (11, 13), (13, 11), (12, 13), (13, 12)] * 4
    serve(fast, lambda x: x * 2, [(rand(*each),) for each in usual])
    passed, note_pass = [], checks.Checks.note_pass
    monkeypatch.setattr(checks.Checks, "note_pass", lambda *args: passed.append(note_pass(*args)))
    assert serve(fast, lambda x: x * 2, [(rand(*shape),)]) == 1 and bool(passed) == is_checked


def test_a_mean_over_the_batch_leaves_the_length_padded(graphed, rand):
    def function(x):
        return x - x.mean(0)

    fast = graphed(function, buckets="auto")
    with expect_fallbacks("padding"):
        assert serve(fast, function, [(rand(a, 8 + b),) for a, b in shapes(60, (3, 8))]) > 40
    assert "{'x': '_ seq'}" in gr.report(fast).buckets[0]


def test_whole_numbers_alone_are_not_trusted(graphed, rand):
    def function(x):
        return (x + x.mean() / 100).argmax(1)

    fast = graphed(function, buckets="auto")
    with expect_fallbacks("padding"):
        assert serve(fast, function, [(rand(5 + n % 2, 3),) for n in range(10)]) == 6
    assert "Return the scores" in gr.report(fast).reasons[0].fix and not gr.report(fast).buckets


def test_dropout_is_unpadded_only_in_training(twins, device, rand):
    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).to(device).requires_grad_(False)
        return model, model

    both = twins(build, buckets="auto", tolerance=1e-4)
    with expect_fallbacks("padding"):
        for rows in (5, 6, 7) * 5:
            both.call(lambda rows=rows: (rand(rows, 3),))
    assert "pad_to_multiple_of" in both.report.reasons[0].fix
    both.replays(lambda: (rand(5, 3),))
    both.change(nn.Module.eval)
    both.replays(lambda: (rand(3, 3),))
    assert "(8, 3)" in both.report.graphs[-1].signature


def test_dropout_stops_no_padding_in_evaluation_after_its_graph_is_evicted(graphed, rand):
    model = nn.Sequential(nn.Softsign(), nn.Dropout())
    fast = graphed(model, buckets="auto", max_graphs=3)
    with expect_fallbacks("padding", maybe=["too_many_graphs", "changing_signature"]):
        for rows in (5, 6, 7, 9):
            for _ in range(20):
                fast(rand(rows, 3))
    model.eval()
    assert serve(fast, model, [(rand(17 + n, 3),) for n in range(14)]) > 8


def test_given_buckets_name_the_tokenizers_option_for_dropout_too(pair):
    both = pair(lambda x: F.dropout(x.t()).t(), buckets=gr.Buckets({"n": (8,)}, {"x": "_ n"}, "_ n"))
    assert "pad_to_multiple_of" in both.falls_back("padding", blamed=False).fix


def test_padding_stops_at_the_end_of_a_table(graphed, device, rand):
    table = rand(27, 3)

    def function(x):
        return x + F.embedding(torch.arange(len(x), device=device), table)

    fast = graphed(function, buckets="auto")
    assert serve(fast, function, [(rand(rows, 3),) for rows in (18, 27, 25, 20, 26, 19, 22, 23, 21, 24, 18, 25)]) >= 3
    assert "{'batch': (27,)}" in gr.report(fast).buckets[0]


def test_padded_rows_that_would_index_out_of_range_never_run(graphed, masked):
    def last_token(x, mask):
        last = mask.sum(1).long() - 1
        return x.gather(1, last[:, None, None].expand(-1, 1, 3))

    fast = graphed(last_token, buckets="auto")
    calls = [(x, torch.ones_like(mask)) for x, mask in masked((a, 4 + b) for a, b in shapes(50, (3, 4)))]
    with expect_fallbacks("padding"):
        assert serve(fast, last_token, calls) > 25
    assert "IndexError: gather got the index -1" in gr.report(fast).reasons[0].message


def test_a_call_that_raises_by_itself_teaches_nothing(graphed, device, rand):
    table = rand(9, 3)
    fast, ids = graphed(lambda ids: table[ids], buckets="auto"), torch.arange(8, device=device)
    serve(fast, table.__getitem__, [(ids[:8],), (ids[:7],)])
    with pytest.raises(IndexError):
        fast(ids[:5].float())
    assert serve(fast, table.__getitem__, [(ids[n % 3 :],) for n in range(9)]) > 5


def test_fills_come_from_how_the_arguments_are_used(graphed, device, rand):
    table = rand(9, 4)

    def function(ids, ignored, labels):
        scores = (F.embedding(ids, table) * (ids != 2)[..., None]).sum(1) + (ids * 0.0 + 1).masked_fill(ignored, 0).sum(
            1, True
        )
        return F.cross_entropy(scores * table[0], labels, ignore_index=-7)

    fast = graphed(function, buckets="auto")
    calls = [(rand(*each, 9).argmax(-1), rand(*each) > 0, rand(each[0], 4).argmax(-1)) for each in shapes(50, (4, 8))]
    assert serve(fast, function, calls) > 30
    assert gr.report(fast).buckets[0].endswith("{'ids': 2, 'ignored': True, 'labels': -7})")


@pytest.mark.parametrize("container", [dict, collections.UserDict])
def test_results_that_are_put_into_an_argument(graphed, rand, container):
    def function(features):
        features["pooled"] = features["x"].sum(1)
        del features["spare"]
        return features

    def serves(fast):
        for shape in shapes(30, (4, 8)):
            features = container(x=(x := rand(*shape)), spare=1)
            assert fast(features) is features and features["x"] is x
            assert_same(dict(features), function({"x": x, "spare": 1}), tolerance=1e-4)
        return counts(fast)[1] > 15

    assert serves(fast := graphed(function, buckets="auto")) and serves(graphed(function, **pasted(fast)))


def test_an_edit_that_only_the_unpadded_call_makes_is_kept(graphed, rand):
    def function(features):
        if len(features["x"]) == 6:
            features["is_six"] = True
        return features["x"] * 2

    fast = graphed(function, buckets="auto")
    with expect_fallbacks("padding"):
        for rows in (5, 7, 5, 7, 5, 7, 6, 6, 6):
            fast(features := {"x": rand(rows, 3)})
            assert ("is_six" in features) == (rows == 6)


def test_effects_happen_once(twins, device, rand):
    def build():
        total = torch.zeros(3, device=device)
        return lambda x: (total.add_(x.sum(0)), x.mul_(2))[1], total

    both = twins(build, buckets="auto", tolerance=1e-4)
    for (rows,) in shapes(20, (8,)):
        both.call(lambda rows=rows: (rand(rows, 3),))
    assert both.report.replays > 10 and both.report.buckets


def test_a_training_step_with_labels(twins, device, rand):
    def build():
        model = nn.Linear(3, 4).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x, labels):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), labels)).backward()
            optimizer.step()
            return loss.detach()

        return step, list(model.parameters())

    both = twins(build, buckets="auto", tolerance=1e-4)
    for (rows,) in shapes(25, (4,)):
        both.call(lambda rows=rows: (rand(4 + rows, 3), rand(4 + rows, 4).argmax(1)))
    assert both.report.replays > 15 and both.report.buckets[0].endswith("{'labels': -100})")


def test_a_function_that_prints_does_so_once_for_each_call(graphed, rand, capsys):
    fast = graphed(lambda x: (print("called"), x * 2)[1], buckets="auto")
    with expect_fallbacks("io"):
        serve(fast, lambda x: x * 2, [(rand(5 + n % 3, 3),) for n in range(10)])
    assert capsys.readouterr().out == "called\n" * 10


def test_star_arguments_empty_arrays_and_flags(graphed, rand):
    def function(both, *arrays):
        return (arrays[0] + arrays[1], arrays[0].sum(1)) if both else arrays[0].sum(0)

    fast = graphed(function, buckets="auto")
    calls = [(n % 2 == 0, rand(n % 9, 3), rand(n % 9, 3)) for n in range(60)]
    assert serve(fast, function, calls) > 35
    for text, own in zip(gr.report(fast).buckets, (calls[::2], calls[1::2]), strict=True):
        assert serve(graphed(function, buckets=eval(text)), function, own) > 20


def test_calls_with_and_without_an_argument_share_one_printed_buckets(graphed, rand):
    def function(x, weights=None):
        return {"y": x * 2} if weights is None else {"y": x * 2, "z": weights + 1}

    fast, calls = (
        graphed(function, buckets="auto"),
        [(rand(5 + n % 3, 3), rand(5 + n % 3))[: 1 + n % 2] for n in range(24)],
    )
    assert serve(fast, function, calls) > 12
    assert serve(graphed(function, **pasted(fast)), function, calls) == 20


def test_common_sizes_earn_a_bucket(graphed, rand):
    fast = graphed(lambda x: x * 2, buckets="auto")
    serve(fast, lambda x: x * 2, [(rand(rows),) for rows in [250, *[65, 70, 75, 80] * 60]])
    assert "{'batch': (80, 128, 256)}" in gr.report(fast).buckets[0]
    assert gr.report(fast).graphs[-1].signature == "x: float32 (80,)"


def test_threads(graphed, masked):
    fast = graphed(masked_mean, buckets="auto")
    calls = masked(shapes(120))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda arguments: fast(*arguments), calls))
    assert_same(results, [masked_mean(*each) for each in calls], tolerance=1e-4)
    assert counts(fast)[1] > 60 and sum(counts(fast)[1:]) == len(calls)


def test_release_and_copies_start_anew(graphed, rand):
    fast, calls = graphed(nn.Softsign(), buckets="auto"), [(rand(5 + n % 3, 3),) for n in range(10)]
    assert serve(fast, F.softsign, calls) > 4 and gr.report(fast).buckets
    copies = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    gr.release(fast)
    for each in (fast, *copies):
        assert not gr.report(each).buckets and not gr.report(each).graphs
        assert serve(each, F.softsign, calls) > 4


def test_precapture_covers_the_sizes_between_its_examples(graphed, masked):
    fast = graphed(masked_mean, buckets="auto")
    assert gr.precapture(fast, masked([(2, 5), (4, 14)])).captures == 4
    assert serve(fast, masked_mean, masked([(2, 5), (4, 9), (3, 14), *shapes(30, (4, 14))])) == 31
    assert counts(fast)[0] == 4 and "{'batch': (2, 4), 'seq': (8, 14)}" in gr.report(fast).buckets[0]


def test_precapture_of_one_example_captures_its_shape(graphed, masked):
    fast = graphed(masked_mean, buckets="auto")
    assert gr.precapture(fast, masked([(3, 5)])).captures == 1
    assert serve(fast, masked_mean, masked([(3, 5)] * 3)) == 3


def test_strict_raises_where_padding_fails(graphed, rand):
    fast = graphed(lambda x: x.mean(0), buckets="auto", strict=True)
    with pytest.raises(gr.CaptureError, match="padding 'batch'"):
        serve(fast, lambda x: x.mean(0), [(rand(5 + n % 3, 3),) for n in range(9)])


@pytest.mark.parametrize("value", ["Auto", True, (8, 16), torch.ones(2)])
def test_another_value_is_an_error(value):
    with pytest.raises(gr.InputError, match="buckets must be 'auto', a Buckets, or None"):
        gr.graphed(abs, buckets=value)


def test_a_call_that_is_too_long_and_raises_adds_no_bucket(graphed, rand):
    table = rand(32, 3)

    def function(x):
        return x + table[: len(x)]

    fast = graphed(function, buckets="auto")
    assert serve(fast, function, [(rand(5 + n % 3, 3),) for n in range(8)]) > 0
    with pytest.raises(RuntimeError, match="must match"):
        fast(rand(50, 3))
    assert serve(fast, function, [(rand(9 + n % 7, 3),) for n in range(12)]) >= 9
    assert "{'batch': (8, 16)}" in gr.report(fast).buckets[0]


PICKS = {
    "amax": lambda x: x.amax(1),
    "min": lambda x: (-x).min(1).values,
    "topk": lambda x: x.topk(2, 1).values,
    "pooling": lambda x: F.adaptive_max_pool1d(x.transpose(1, 2).contiguous(), 1),
    "a scale": lambda x: x / x.amax(1, keepdim=True),
}


@pytest.mark.parametrize("name", PICKS)
def test_a_maximum_with_no_mask_keeps_its_length(graphed, rand, name):
    """Zeros change nothing in it until all the values are negative."""
    function, sizes = PICKS[name], [(2 + a, 4 + b) for a, b in shapes(40, (2, 3))]
    fast = graphed(function, buckets="auto")
    with expect_fallbacks("padding"):
        serve(fast, function, [(rand(*shape, 2).abs() + 1,) for shape in sizes])
        assert serve(fast, function, [(-rand(*shape, 2).abs() - 1,) for shape in sizes[:6]]) == 6
    (reason,) = gr.report(fast).reasons
    assert "'seq'" in reason.message and reason.line == function.__code__.co_firstlineno
    assert "{'x': 'batch _ _'}" in gr.report(fast).buckets[0]


def convolved(x):
    return F.conv1d(x.T[None], torch.ones(8, 8, 1, device=x.device) / 8)[:, :, 1:]


def filled_in_a_loop(x):
    result = x.new_zeros(len(x), 3)
    for position, row in enumerate(x):
        result[position] = row[:3]
    return result


HIDDEN_PICKS = {
    "beside an axis of the same size": lambda x: x.amax(0),
    "transposed": lambda x: (x.T * 2).contiguous().amax(1),
    "after a threshold": lambda x: torch.where((x > 0) & (x < 9), x, x / 10).amax(0),
    "flattened": lambda x: x.flatten().max(),
    "after a product": lambda x: (x @ torch.eye(8, device=x.device)).amax(0),
    "shortened": lambda x: convolved(x).amax(2),
    "in windows": lambda x: F.max_pool1d(x.T, 3, 1, 1).T,
    "shortened and summed": lambda x: convolved(x).sum(1).amax(1),
    "shortened and indexed": lambda x: x[1:][:, [0, 2]].amax(0),
    "doubled": lambda x: (torch.stack([x, x]).flatten(0, 1) @ x.new_ones(8, 3)).amax(0),
    "filled in a loop": lambda x: filled_in_a_loop(x).amax(0),
    "joined after a loop": lambda x: torch.cat([each * 2 for each in x.split(1)]).amax(0),
    "sorted": lambda x: x.sort(0, descending=True).values[0].clone(),
    "by rank": lambda x: (-x).kthvalue(1, 0).values,
    "running": lambda x: x.cummax(0).values[-1].clone(),
}


@pytest.mark.parametrize("function", HIDDEN_PICKS.values(), ids=HIDDEN_PICKS)
def test_a_maximum_over_the_padded_axis_is_found_whatever_the_sizes(graphed, rand, function):
    fast = graphed(function, buckets="auto")
    with expect_fallbacks("padding"):
        serve(fast, function, [(rand(8 - n % 4, 8).abs() + 1,) for n in range(120)])
        assert serve(fast, function, [(-rand(6, 8).abs() - 1,) for _ in range(8)]) == 8
    assert "picks the largest" in gr.report(fast).reasons[0].message


@pytest.mark.parametrize("name", ["features", "classes", "pixels", "tokens", "summed", "stacked", "gated"])
def test_a_maximum_over_another_axis_of_the_buckets_size_is_padded(graphed, device, rand, name):
    linear, convolution = nn.Linear(8, 8).to(device), nn.Conv2d(7, 8, 3, padding=1).to(device)
    function = {
        "features": lambda x: x.amax(-1),
        "classes": lambda x: linear(x[:, 0, 0]).softmax(-1).max(-1).values,
        "pixels": lambda x: F.max_pool2d(convolution(x).relu(), 2),
        "tokens": lambda x: linear(x[:, :, 0].contiguous()).amax(1),
        "summed": lambda x: x.sum(1).amax(2),
        "stacked": lambda x: torch.stack([x, x], 1).amax(3),
        "gated": lambda x: F.glu(torch.cat([x, x], 3)).amax(3),
    }[name]
    fast = graphed(function, buckets="auto")
    with torch.no_grad():
        serve(fast, function, [(rand(8 - n % 4, 7, 8, 8),) for n in range(40)])
        assert serve(fast, function, [(rand(5 + n % 3, 7, 8, 8),) for n in range(6)]) == 6
    assert "{'batch': (8,)}" in gr.report(fast).buckets[0]


@pytest.mark.parametrize("name", ["mm", "embedding", "max_pool3d"])
def test_a_custom_op_with_the_name_of_one_of_pytorchs_is_padded(graphed, device, rand, name):
    @torch.library.custom_op(f"padded_on_{device}::{name}", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    fast = graphed(lambda x: double(x), buckets="auto")
    assert serve(fast, double, [(rand(5 + n % 3),) for n in range(20)]) > 12
    assert "{'batch': (8,)}" in gr.report(fast).buckets[0]


def test_a_maximum_that_is_masked_or_over_another_axis_is_padded(graphed, masked):
    def function(x, mask):
        return x.masked_fill(mask[..., None] == 0, -1e4).amax(1), x.sum(1)[:, :1].repeat(1, 4).cumsum(1).amax(1)

    fast = graphed(function, buckets="auto")
    assert serve(fast, function, masked((2 + a, 4 + b) for a, b in shapes(20, (2, 4)))) > 12
    assert "{'batch': (4,), 'seq': (8,)}" in gr.report(fast).buckets[0]


POSITIONS = {
    "a range": lambda x, start: start + torch.arange(len(x), device=x.device),
    "an expanded start": lambda x, start: start.expand(len(x)) + torch.arange(len(x), device=x.device),
    "a count of ones": lambda x, start: start + torch.ones_like(x[:, 0], dtype=torch.long).cumsum(0) - 1,
}


@pytest.mark.parametrize("positions", POSITIONS.values(), ids=POSITIONS)
@pytest.mark.parametrize("is_state", [False, True])
def test_padded_positions_after_an_offset_never_run(graphed, device, rand, is_state, positions):
    table, start = rand(20, 3), torch.tensor(0, device=device)

    def function(x, given):
        return x + F.embedding(positions(x, start if is_state else given), table)

    fast = graphed(function, buckets="auto")
    with expect_fallbacks("padding"):
        serve(fast, function, [(rand(5 + n % 3, 3), start.clone()) for n in range(20)])
        start.fill_(15)
        assert serve(fast, function, [(rand(5, 3), start.clone()) for _ in range(3)]) == 3
    assert "out of bounds" in gr.report(fast).reasons[0].message


def test_a_transposed_argument_gives_the_plain_strides(graphed, rand):
    def function(x):
        return x * 2, (x * 2).transpose(1, 2)

    fast = graphed(function, buckets="auto")
    assert serve(fast, function, [(rand(2 + a, 3, 4 + b).transpose(1, 2),) for a, b in shapes(16, (2, 3))]) > 8


def test_a_result_that_is_a_slice_can_be_viewed_as_the_plain_one_can(graphed, rand):
    fast = graphed(lambda x: (x * 2)[..., :2], buckets="auto")
    for a, b in shapes(16, (2, 3)):
        x = rand(2 + a, 4 + b, 3)
        assert torch.equal(fast(x).view(-1, 2), (x * 2)[..., :2].view(-1, 2))
    assert counts(fast)[1] > 8


@pytest.mark.parametrize("is_nested", [False, True])
def test_printed_buckets_take_a_plain_object_apart(graphed, rand, is_nested):
    def function(batch):
        return (batch[0] if is_nested else batch).x * 2

    fast, batches = graphed(function, buckets="auto"), [SimpleNamespace(x=rand(5 + n % 3, 3)) for n in range(24)]
    calls = [([each] if is_nested else each,) for each in batches]
    assert serve(fast, function, calls) > 8
    assert serve(graphed(function, **pasted(fast)), function, calls) > 20
