"""What a capture cannot hold runs plainly, once, with a reason that points at the user's line."""

import warnings

import pytest
import torch
from helpers import CALLS, falls_back, kinds
from helpers.sources import program

import graphreplay as gr


def reads_on_the_host(x):
    return x * float(str(x.max().item()))  # blamed


def test_a_sparse_tensor(twins, device):
    def build():
        matrix = torch.eye(3, device=device).to_sparse()
        return lambda x: torch.sparse.mm(matrix, x), None  # blamed

    twins(build).falls_back("unsupported_tensor")


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x.shape[0]], ids=["same", "size"])
def test_a_body_with_no_ops(pair, function):
    pair(function).falls_back("no_gpu_work", blamed=False)


def test_a_body_that_only_makes_a_view_replays(pair):
    pair(lambda x: x.t()).replays()


def test_a_body_with_no_tensors(pair):
    pair(lambda n: n + 1).falls_back("no_gpu_work", lambda: (3,), blamed=False)


def test_the_bodys_own_handlers_cannot_hide_a_refusal(pair):
    def careful(x):
        try:
            scale = float(str(x.max().item()))  # blamed
        except BaseException:
            scale = 1.0
        return x * scale

    pair(careful).falls_back("host_read")


def test_one_signature_falls_back_and_another_replays(pair, rand):
    def step(x, exact):
        return x / (float(str(x.max().item())) if exact else 2)  # blamed

    both = pair(step)
    both.replays(lambda: (rand(), False))
    both.falls_back("host_read", lambda: (rand(), True))
    both.replays(lambda: (rand(), False), calls=2)
    both.replays(lambda: (rand(5), False))


def test_one_cause_warns_once_over_many_signatures(pair, rand):
    both = pair(reads_on_the_host)
    with falls_back(both.fast, "host_read"):
        for size in [2, 3, 4] * CALLS:
            both.call(lambda size=size: (rand(size),))


def test_the_reason_points_into_a_helper(pair):
    def peak(x):
        return float(str(x.max().item()))  # blamed

    def normalise(x):
        return x / peak(x)

    reason = pair(normalise).falls_back("host_read")
    assert reason.file == __file__
    for part in (f"{__file__}:{reason.line}", "normalise()", "item()", reason.fix):
        assert part in str(reason)


def test_a_read_inside_a_library_is_blamed_on_the_users_line(pair):
    def score(x):
        return x * len(format(x.sum(), ".1f"))  # blamed

    assert "_tensor.py" in pair(score).falls_back("host_read").message


@pytest.mark.parametrize("warmup", [0, 2])
def test_strict_raises_the_reason_and_the_call_has_no_effect(graphed, device, rand, warmup):
    total = torch.zeros(1, device=device)

    @graphed(strict=True, warmup=warmup)
    def step(x):
        total.add_(1)
        return x * complex(x.max())  # refused even with no warm-up

    for _ in range(warmup):
        step(rand())
    for _ in range(3):
        with pytest.raises(gr.CaptureError) as caught:
            step(rand())
    (reason,) = gr.report(step).reasons
    assert reason.kind == "host_read"
    assert f"{__file__}:{reason.line}" in str(caught.value)
    assert reason.fix in str(caught.value)
    assert total.item() == warmup


def test_a_fallback_warning_turned_into_an_error_leaves_the_wrapper_usable(pair):
    both = pair(reads_on_the_host)
    both.call()
    both.call()
    with warnings.catch_warnings(), pytest.raises(gr.FallbackWarning):
        warnings.simplefilter("error", gr.FallbackWarning)
        both.fast(torch.ones(3, 4, device=both.device))
    both.stays_eager()
    assert kinds(both.fast) == ["host_read"]


def test_a_reason_names_the_line_that_is_easiest_to_edit(graphed, rand, install):
    module = install(program("import time", "time.time() > 0", "pass"))
    direct, indirect = graphed(module.step), graphed(lambda x: module.step(x))
    with pytest.warns(gr.FallbackWarning):
        for _ in range(CALLS):
            direct(rand()), indirect(rand())
    (inner,), (outer,) = gr.report(direct).reasons, gr.report(indirect).reasons
    assert (inner.file, outer.file) == (module.__file__, __file__)
    assert f"(inside application.py:{inner.line})" in outer.message
