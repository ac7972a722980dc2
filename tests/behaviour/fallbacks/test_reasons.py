"""What a capture cannot hold runs plainly, once, with a reason that points at the user's line."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from helpers import CALLS, assert_same, counts, falls_back, kinds

import graphreplay as gr

HOST_READS = {
    "item": lambda x: x * x.max().item(),  # blamed
    "float": lambda x: x * float(x[0, 0]),  # blamed
    "tolist": lambda x: x * x.tolist()[0][0],  # blamed
    "format": lambda x: x * len(f"{x[0, 0]:.1f}"),  # blamed
    "tensor of tensors": lambda x: torch.tensor([x[0, 0], x[1, 1]], device=x.device),  # blamed
}
DYNAMIC_SHAPES = {
    "mask": lambda x: x[x > 0],  # blamed
    "nonzero": lambda x: x.relu().nonzero(),  # blamed
    "where": lambda x: torch.where(x > 0),  # blamed
    "masked_select": lambda x: x.masked_select(x > 0).sum(),  # blamed
    "unique": lambda x: x.round().unique(),  # blamed
    "bincount": lambda x: x.abs().long().flatten().bincount(),  # blamed
    "repeat_interleave": lambda x: x[0].repeat_interleave(x[1].abs().long() + 1),  # blamed
}


@pytest.mark.parametrize("name", HOST_READS)
def test_host_reads(pair, name):
    pair(HOST_READS[name]).falls_back("host_read")


@pytest.mark.parametrize("name", ["item", "float"])
def test_host_reads_in_inference_mode(pair, name):
    with torch.inference_mode():
        pair(HOST_READS[name]).falls_back("host_read")


@pytest.mark.parametrize(
    "read",
    [lambda x: x * float(x.cpu().numpy()[0, 0]), lambda x: (x + 1, repr(x))],
    ids=["numpy", "repr"],
)
def test_roundabout_host_reads(pair, read):
    both = pair(read)
    both.stays_right()
    assert both.report.replays == 0


@pytest.mark.parametrize("name", DYNAMIC_SHAPES)
def test_shapes_that_depend_on_values(pair, name):
    pair(DYNAMIC_SHAPES[name]).falls_back("dynamic_shape")


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x * torch.tensor(0.5, device=x.device), id="scalar"),
        pytest.param(lambda x: x + x.new_tensor([1, 2, 3, 4]), id="new_tensor"),
        pytest.param(lambda x: torch.tensor([[1.0, 2, 3, 4]] * 3, device=x.device).add_(x), id="written in place"),
        pytest.param(lambda x: x.clone().index_fill_(0, torch.as_tensor([0, 2], device=x.device), 9), id="indices"),
    ],
)
def test_a_literal_becomes_a_constant(pair, function):
    pair(function).replays()


def test_a_host_read_that_is_skipped_under_capture(pair):
    def validated(x):
        if not torch.cuda.is_current_stream_capturing() and x.isnan().any():
            raise ValueError("NaN")
        return x + 1

    both = pair(validated)
    both.plain = lambda x: x + 1
    both.replays()


def test_a_sparse_tensor(twins, device):
    def build():
        matrix = torch.eye(3, device=device).to_sparse()
        return lambda x: torch.sparse.mm(matrix, x), None  # blamed

    twins(build).falls_back("unsupported_tensor")


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x.t(), lambda x: x.shape[0]], ids=["same", "view", "size"])
def test_a_body_with_no_kernels(pair, function):
    pair(function).stays_right()


def test_a_body_with_no_tensors(pair):
    pair(lambda n: n + 1).falls_back("no_gpu_work", lambda: (3,), blamed=False)


def test_the_bodys_own_handlers_cannot_hide_a_refusal(pair):
    def careful(x):
        try:
            scale = x.max().item()  # blamed
        except BaseException:
            scale = 1.0
        return x * scale

    pair(careful).falls_back("host_read")


@pytest.mark.parametrize("warmup", [0, 2])
def test_a_failed_attempt_leaves_no_effect_behind(twins, rand, warmup):
    def build():
        state = SimpleNamespace(total=rand(), h=rand(), flag=False, table={})

        def step(x, notes):
            x.mul_(2)
            notes.append("seen")
            state.total.add_(x)
            state.h, state.table["last"] = state.h + x, x + 1
            return x * x.max().item()  # blamed

        return step, state

    twins(build, warmup=warmup).falls_back("host_read", lambda: (rand(), []))


def test_one_signature_falls_back_and_another_replays(pair, rand):
    def step(x, exact):
        return x / (x.max().item() if exact else 2)  # blamed

    both = pair(step)
    both.replays(lambda: (rand(), False))
    both.falls_back("host_read", lambda: (rand(), True))
    both.replays(lambda: (rand(), False), calls=2)
    both.replays(lambda: (rand(5), False))


def test_one_cause_warns_once_over_many_signatures(pair, rand):
    both = pair(HOST_READS["item"])
    with falls_back(both.fast, "host_read"):
        for size in [2, 3, 4] * CALLS:
            both.call(lambda size=size: (rand(size),))


def test_the_reason_points_into_a_helper(pair):
    def peak(x):
        return x.max().item()  # blamed

    def normalise(x):
        return x / peak(x)

    reason = pair(normalise).falls_back("host_read")
    assert reason.file == __file__
    for part in (f"{__file__}:{reason.line}", "normalise()", "item()", reason.fix):
        assert part in str(reason)


def test_a_read_inside_a_library_is_blamed_on_the_users_line(pair):
    def score(x):
        return torch.distributions.Normal(x, x.exp(), validate_args=True).log_prob(x)  # blamed

    assert "distributions" in pair(score).falls_back("host_read").message


@pytest.mark.parametrize("warmup", [0, 2])
def test_strict_raises_the_reason_and_the_call_has_no_effect(graphed, device, rand, warmup):
    total = torch.zeros(1, device=device)

    @graphed(strict=True, warmup=warmup)
    def step(x):
        total.add_(1)
        return x * x.max().item()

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
    both = pair(HOST_READS["item"])
    both.call()
    both.call()
    with warnings.catch_warnings(), pytest.raises(gr.FallbackWarning):
        warnings.simplefilter("error", gr.FallbackWarning)
        both.fast(torch.ones(3, 4, device=both.device))
    both.stays_right()


class Problem(Exception):
    pass


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exception_reaches_the_caller_after_the_effects_before_it(graphed, device, rand, warmup, strict):
    state, problem = SimpleNamespace(total=torch.zeros(1, device=device), fail=True), Problem("from the body")

    @graphed(warmup=warmup, strict=strict)
    def step(x):
        state.total.add_(1)
        if state.fail:
            raise problem
        return x + 1

    for calls in range(1, CALLS):
        with pytest.raises(Problem) as caught:
            step(rand())
        assert caught.value is problem
        assert (problem.__cause__, problem.__context__) == (None, None)
        assert caught.traceback[-1].name == "step"
        assert state.total.item() == calls
    assert counts(step)[:2] == (0, 0)
    state.fail = False
    for _ in range(CALLS):
        x = rand()
        assert_same(step(x), x + 1)
    assert counts(step)[1] >= 2, gr.report(step)


def test_pytorchs_own_error_for_a_bad_shape(pair, rand):
    both = pair(lambda a, b: a @ b)
    both.replays(lambda: (rand(3, 4), rand(4, 2)))
    for _ in range(CALLS):
        with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
            both.fast(rand(3, 4), rand(3, 4))
        assert caught.type is RuntimeError
    both.replays(lambda: (rand(3, 4), rand(4, 2)), calls=2)


def test_an_exception_caught_inside_the_body(pair):
    def step(x):
        try:
            return x.view(5)
        except RuntimeError:
            return x + 1

    pair(step).replays()


@pytest.mark.parametrize(("error", "kind"), [(Problem, "capture_failed"), (torch.OutOfMemoryError, "out_of_memory")])
def test_an_error_that_only_a_capture_meets(pair, rand, error, kind):
    def step(x):
        y = x + torch.rand_like(x)
        if torch.cuda.is_current_stream_capturing():
            raise error("not while capturing")  # blamed
        return y

    both = pair(step)
    both.plain = lambda x: x + torch.rand_like(x)
    both.falls_back(kind, calls=2 * CALLS)
    pair(both.plain).replays()


def test_an_interrupt_during_capture(graphed, pair, rand):
    state = SimpleNamespace(interrupt=True, last=None)

    @graphed(warmup=0)
    def step(x):
        state.last = x + torch.rand_like(x)
        if state.interrupt:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        step(rand())
    assert state.last is None
    assert not torch.cuda.is_current_stream_capturing()
    state.interrupt = False
    for _ in range(CALLS):
        step(rand())
    assert counts(step)[1] >= 2
    assert kinds(step) == []
    pair(lambda x: x + torch.rand_like(x)).replays()
