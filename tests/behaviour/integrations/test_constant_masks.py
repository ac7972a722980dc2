"""A constant attention mask that is built only under capture is dropped, which gives the plain call's bits."""

import contextlib
import math

import pytest
import torch
from helpers import CALLS, assert_same, counts
from helpers.pytorch import inputs
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

import graphreplay as gr
from graphreplay.tuning import TUNING

LENGTH = 8


def is_capturing():
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # in a build without CUDA
        return False


def ones(x):
    return torch.ones(x.shape[-2], x.shape[-2], dtype=torch.bool, device=x.device)


def causal(x):
    positions = torch.arange(x.shape[-2], device=x.device)
    return (positions[:, None] >= positions).expand(len(x), 1, -1, -1)


def additive(x):
    return torch.full((LENGTH, LENGTH), -math.inf, device=x.device).triu_(1)


def written_in_place(x):
    mask = ones(x)
    for row in range(LENGTH):
        mask[row, row + 1 :].zero_()
    return mask


def partly_from_the_input(x):
    mask = ones(x)
    mask[0, 1:].logical_and_(x[0, 0, 1:, 0] < 100)
    return mask


def attend(x, build=causal, is_causal=True, **options):
    if is_capturing():
        return attention(x, x.sin(), x.cos(), build(x), **options)
    return attention(x, x.sin(), x.cos(), is_causal=is_causal, **options)


def unmasked(fast):
    """For each graph, the number of calls whose mask was dropped."""
    notes = ([note for note in graph.passes if note.startswith("unmasked: ")] for graph in gr.report(fast).graphs)
    return [int(each[0].split()[1]) if each else 0 for each in notes]


@pytest.fixture
def heads(rand):
    return lambda: (rand(2, 4, LENGTH, 16),)


@pytest.fixture
def drops(pair, heads):
    def check(function, count=1, make=heads):
        both = pair(function, tolerance=0)
        both.replays(make)
        assert unmasked(both.fast) == [count]
        return both.fast

    return check


@pytest.fixture
def keeps(graphed, heads):
    def check(function, make=heads, **options):
        # A process's first attention can change a setting, and then one wrapper would warm up a call longer.
        function(*make())
        # Strict, or some calls might run plainly to be timed.
        fast, reference = (graphed(function, strict=True, optimize=each, **options) for each in (True, False))
        for _ in range(CALLS):
            arguments = make()
            assert_same(fast(*arguments), reference(*arguments), tolerance=0)
        assert counts(fast)[1] >= 2 and unmasked(fast) == unmasked(reference) == [0]

    return check


@pytest.mark.parametrize(
    ("build", "is_causal"),
    [
        (ones, False),
        (lambda x: torch.ones_like(x[..., :LENGTH], dtype=torch.bool), False),
        (lambda x: x.new_zeros(1, LENGTH), False),
        (causal, True),
        (additive, True),
        (written_in_place, True),
    ],
)
def test_a_mask_that_says_what_the_plain_call_does_is_dropped(drops, build, is_causal):
    drops(lambda x: attend(x, build, is_causal))


@pytest.mark.parametrize(
    ("build", "is_causal"),
    [
        (ones, True),
        (causal, False),
        (lambda x: ones(x).tril(1), True),
        (lambda x: causal(x).mT, True),
        (lambda x: additive(x).clamp(min=-2), True),
        (lambda x: causal(x).float(), True),
        (lambda x: x[..., :LENGTH] < 100, False),
        (partly_from_the_input, False),
        (lambda x: torch.ones(LENGTH, LENGTH, device=x.device).exp() > 1, False),
    ],
)
def test_any_other_mask_is_kept(keeps, build, is_causal):
    keeps(lambda x: attend(x, build, is_causal))


def test_attention_is_given_no_mask(drops):
    class Telling(torch.overrides.TorchFunctionMode):
        """Some kernels give the same bits with the mask and without."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            has_mask = function is attention and (len(args) > 3 or (kwargs or {}).get("attn_mask") is not None)
            result = function(*args, **kwargs or {})
            return result + 1 if has_mask else result

    def function(x):
        with Telling():
            return attend(x)

    drops(function)


def test_a_mask_from_state_is_kept(keeps, device):
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device)
    keeps(lambda x: attend(x, lambda x: mask.clone(), False))


def test_a_mask_that_the_plain_call_passes_is_kept(drops):
    drops(lambda x: attention(x, x, x, causal(x)), count=0)
    drops(lambda x: attend(attention(x, x, x, causal(x))), count=1)


def test_a_call_that_differs_in_more_than_the_mask_is_kept(keeps):
    keeps(lambda x: attend(x, scale=0.5 if is_capturing() else 0.25))


def test_a_mask_that_is_written_between_two_calls(drops, keeps):
    def twice(x, is_causal):
        mask = ones(x)
        x = attend(x, lambda x: mask, False)
        return attend(x, lambda x: mask.tril_(), is_causal)

    drops(lambda x: twice(x, True), count=2)
    keeps(lambda x: twice(x, False))


@pytest.mark.parametrize(
    "other",
    [
        lambda x: attend(x, partly_from_the_input, False),
        lambda x: attention(x, x, x) if is_capturing() else x,
        lambda x: x if is_capturing() else attention(x, x, x),
    ],
)
def test_all_masks_are_dropped_or_none(keeps, other):
    keeps(lambda x: other(attend(x)))
    keeps(lambda x: attend(other(x)))


def test_beside_a_mask_that_the_plain_call_passes_for_some_inputs(keeps):
    def function(x):
        mask = x[..., :LENGTH] < 1
        return attend(attention(x, x, x, mask if is_capturing() or not mask.all() else None))

    keeps(function)


def test_masks_are_kept_with_control_flow(keeps):
    keeps(lambda x: attend(x) * (2 if x.max() < 100 else 3))
    keeps(lambda x: gr.cond(x.sum() > 0, torch.sin, torch.cos, attend(x)))


def test_beside_compiled_code_that_runs_ops(drops):
    compiled = torch.compile(lambda x: attention(x, x, x), backend="eager")
    drops(lambda x: attend(compiled(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_masks_are_kept_beside_compiled_kernels(keeps, device):
    compiled = torch.compile(lambda x: x.sin() + 1)
    keeps(lambda x: compiled(attend(x)))


def test_masks_are_kept_without_a_warm_up(keeps):
    keeps(attend, warmup=0)


def test_masks_are_kept_with_the_pass_off(keeps, monkeypatch):
    monkeypatch.setattr(TUNING, "passes", TUNING.passes - {"masks"})
    keeps(attend)


@pytest.mark.parametrize("mode", ["inference", "autocast", "default device"])
def test_modes(drops, device, mode):
    def function(x):
        default = torch.device(device) if mode == "default device" else contextlib.nullcontext()
        with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"), default:
            return grouped(attend(x, additive))

    with torch.inference_mode(mode == "inference"):
        drops(function, count=2)


def test_each_precaptured_bucket(graphed, rand):
    fast = graphed(attend, buckets=gr.Buckets({"n": (2, 4)}, {"x": "n _ _ _"}, "n _ _ _"))
    gr.precapture(fast, [(rand(2, 4, LENGTH, 16),)])
    for size in (2, 4):
        x = rand(size, 4, LENGTH, 16)
        assert_same(fast(x), attend(x), tolerance=0)
    assert unmasked(fast) == [1, 1] and counts(fast) == (2, 2, 0)


# Grouped heads


def repeat(x):
    return x[:, :, None].expand(-1, -1, 4 // x.shape[1], -1, -1).flatten(1, 2)


def grouped(x, count=2, repeat=repeat):
    key, value = x[:, :count].sin(), x.cos()[:, -count:]
    if is_capturing():
        return attention(x, repeat(key), repeat(value), causal(x))
    return attention(x, key, value, is_causal=True, enable_gqa=True)


def repeat_and_write_the_original(x):
    repeated = repeat(x)
    x.mul_(2)
    return repeated


@pytest.mark.parametrize("count", [1, 2, 4])
def test_repeated_heads_are_grouped_again(drops, count):
    drops(lambda x: grouped(x, count))


@pytest.mark.parametrize(
    "repeat",
    [
        lambda x: x.repeat(1, 2, 1, 1),
        lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2),
        lambda x: repeat(x).mul_(2),
        lambda x: repeat(x * 2),
        repeat_and_write_the_original,
    ],
)
def test_heads_that_are_not_just_repeated_are_kept(keeps, repeat):
    keeps(lambda x: grouped(x, repeat=repeat))


# Training


def recomputed(x):
    mask = causal(x) if is_capturing() else None
    options = {"use_reentrant": False, "preserve_rng_state": False}
    return checkpoint(lambda x: attention(x, x.sin(), x.cos(), mask, is_causal=mask is None), x, **options)


@pytest.mark.parametrize(
    ("forward", "is_whole_step", "count"),
    [
        (lambda x: attend(x, dropout_p=0.25), False, 1),
        (lambda x: attend(x, dropout_p=0.25), True, 1),
        (grouped, False, 0),
        (recomputed, True, 2),
        (recomputed, False, 0),
    ],
)
def test_gradients(graphed, heads, forward, is_whole_step, count):
    def run(wrap):
        torch.manual_seed(0)
        inputs.manual_seed(1)
        weight = heads()[0].requires_grad_()

        def backward(y):
            return y.detach(), torch.autograd.grad(y.sin().sum(), weight)

        function = wrap(lambda x: backward(forward(x * weight)) if is_whole_step else forward(x * weight))
        return [function(*heads()) if is_whole_step else backward(function(*heads())) for _ in range(CALLS)], function

    # A process's first attention may change a setting, which would cost only the first run another warm-up.
    attend(*heads())
    got, fast = run(graphed)
    want, _ = run((lambda function: function) if count else lambda function: graphed(function, optimize=False))
    assert_same(got, want, tolerance=0)
    assert counts(fast)[1] >= 2 and unmasked(fast) == [count]


def test_code_that_attention_calls_back_is_still_guarded(twins, heads):
    def build():
        class Scaled(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                return function(*args, **kwargs or {}) * state["factor"]

        def function(x):
            with Scaled():
                return attention(x, x, x)

        state = {"factor": 2}
        return function, state

    twins(build).follows(lambda state: state.update(factor=3), heads)


# Hugging Face


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["Bert", "GPT2", "Llama"])
def test_transformers(drops, device, monkeypatch, name, dtype):
    transformers = pytest.importorskip("transformers")
    # Later releases build these masks only for export.
    for check in ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa"):
        ignores = getattr(transformers.masking_utils, check)
        monkeypatch.setattr(
            transformers.masking_utils, check, lambda *a, ignores=ignores, **k: not is_capturing() and ignores(*a, **k)
        )
    sizes = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 64, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    sizes |= {"num_key_value_heads": 2} if name == "Llama" else {}
    config = getattr(transformers, f"{name}Config")(attn_implementation="sdpa", use_cache=False, **sizes)
    model = getattr(transformers, f"{name}Model")(config).to(device, dtype).eval()

    def tokens():
        return (torch.randint(50, (2, LENGTH), generator=inputs).to(device),)

    with torch.no_grad():
        drops(lambda ids: model(ids).last_hidden_state, count=2, make=tokens)
