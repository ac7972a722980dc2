"""What cannot be served runs as it does plainly and says why. Following the fix makes it replay."""

import functools
import re

import pytest
import torch
from helpers import assert_same, expect_fallbacks

import graphreplay as gr
from behaviour.generation.shared import (
    CACHE,
    DETAILS,
    TOLERANCE,
    agree,
    decoder,
    plain_data,
    prompt,
    serves,
    t5,
    transformers,
)
from graphreplay.frameworks.transformers import steps
from graphreplay.function import generation


def runs_plainly(fast, model, request, fix, kind="generation", **options):
    with expect_fallbacks(kind):
        assert agree(fast, model, request, **options) == 0
    (reason,) = gr.report(fast).reasons
    assert reason.fix.startswith(fix)
    assert reason.file.endswith("shared.py")


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"use_cache": False}, "Leave that option out"),
        ({"prompt_lookup_num_tokens": 2}, "Leave that option out"),
        ({"output_attentions": True}, "Leave output_attentions off"),
        ({"logits_to_keep": torch.tensor([0, -1])}, "Leave that argument out"),
        ({"num_beams": 2, "cache_implementation": "static", "disable_compile": True}, "Leave the choice of cache"),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_options(graphed, device, options, fix):
    model = decoder(device, attn_implementation="eager")
    runs_plainly(fast := graphed(model), model, prompt(device), fix, **options)
    serves(fast, model, device)


def test_strict_raises(graphed, device):
    with pytest.raises(gr.CaptureError, match="use_cache=False"):
        graphed(decoder(device), strict=True).generate(**prompt(device), use_cache=False)


def test_a_cache_of_the_users_own_class(graphed, device):
    class Halved(transformers.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, values / 2, *args, **kwargs)

    model, request = decoder(device), prompt(device) | DETAILS
    fast = graphed(model)
    with pytest.warns(gr.FallbackWarning, match="is a Halved. Use the default cache"):
        got = fast.generate(**request, **{CACHE: Halved()})
    assert_same(got.logits, model.generate(**request, **{CACHE: Halved()}).logits)
    serves(fast, model, device)


def hook_attention(model, monkeypatch):
    model.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: (output[0] * 2, output[1]))


def undeclare(model, monkeypatch):
    monkeypatch.setattr(type(model), "_can_compile_fullgraph", False)


def upgrade(model, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "6.0.0.dev0")


@pytest.mark.parametrize(
    ("change", "kind", "fix"),
    [
        (hook_attention, "generation", "Remove that hook"),
        (undeclare, "generation", "If it does"),
        (upgrade, "version", "Use a release of transformers"),
    ],
)
def test_a_static_cache_of_the_users_replays_where_ours_may_not(graphed, device, monkeypatch, change, kind, fix):
    model, request = decoder(device), prompt(device) | DETAILS
    change(model, monkeypatch)
    runs_plainly(fast := graphed(model), model, prompt(device), fix, kind)
    got = fast.generate(**request, **{CACHE: transformers.StaticCache(model.config, max_cache_len=32)})
    assert_same(got.logits, model.generate(**request).logits, tolerance=TOLERANCE)
    assert gr.report(fast).replays >= 6


def test_a_hook_that_cannot_see_the_cache_replays(graphed, device):
    model, seen = decoder(device), []
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: seen.append(output.sum(-1)))
    fast = graphed(model)
    for _ in range(3):
        seen.clear()
        replays = agree(fast, model, prompt(device))
        assert_same(seen[:10], seen[10:], tolerance=TOLERANCE)
    assert replays > 5


def test_another_attention_function(graphed, device):
    transformers.AttentionInterface.register("other", transformers.AttentionInterface()["sdpa"])
    model = decoder(device, attn_implementation="other")
    runs_plainly(fast := graphed(model), model, prompt(device), "Load the model with attn_implementation")
    model.set_attn_implementation("sdpa")
    serves(fast, model, device)


def test_a_compiled_model(graphed, device):
    model = decoder(device)
    model._compiled_call_impl = model._call_impl  # what `compile()` sets, without the wait
    runs_plainly(fast := graphed(model), model, prompt(device), "Call generate() with its default options")
    del model._compiled_call_impl
    serves(fast, model, device)


def test_a_growing_cache_in_the_users_loop(graphed, device):
    model = decoder(device)
    fast, cache = graphed(model), transformers.DynamicCache(config=model.config)
    with pytest.warns(gr.FallbackWarning, match=r"call generate\(\) on the graphed model"), torch.no_grad():
        for _ in range(10):
            fast(prompt(device, 1)["input_ids"], **{CACHE: cache})
    serves(fast, model, device)


def test_a_source_with_no_token(graphed, device):
    model, request = t5(device), prompt(device, batch=2)
    request["attention_mask"][1] = 0
    runs_plainly(fast := graphed(model), model, request, "Leave that row out")
    serves(fast, model, device)


def test_too_many_batch_sizes(graphed, device):
    model = decoder(device)
    fast = graphed(model, max_graphs=1)
    serves(fast, model, device)
    runs_plainly(fast, model, prompt(device, batch=2), "Use fewer batch sizes", "too_many_graphs")
    serves(fast, model, device)


def test_a_cache_is_replaced_once_it_has_paid(graphed, device, monkeypatch):
    monkeypatch.setattr(generation, "_REPLAYS_PER_REPLACEMENT", 20)
    model = decoder(device)
    fast = graphed(model, max_graphs=1)
    for batch in (1, 2):
        serves(fast, model, device, batch)
    assert len(gr.report(fast).graphs) == 1


def test_steps_that_cannot_be_captured_go_back_to_the_plain_cache(graphed, device, capsys):
    model = decoder(device)
    model.lm_head.register_forward_hook(lambda *_: print("step"))
    fast = graphed(model)
    with expect_fallbacks("io"):
        agree(fast, model, prompt(device, new=30))
    assert capsys.readouterr().out.count("step") == 60
    assert gr.report(fast).bytes_held == 0


def test_no_memory_for_a_static_cache(graphed, device, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    model = decoder(device)
    monkeypatch.setattr(steps.caches, "static_like", fail)
    runs_plainly(graphed(model), model, prompt(device), "Free device memory", "out_of_memory")


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_large_cache_is_timed_against_plain_steps(graphed, device, monkeypatch, is_kept):
    monkeypatch.setattr(generation, "_TIMED_BYTES", 0)
    monkeypatch.setattr(generation, "times_parts", lambda backend: True)

    class Decided(generation.SpeedCheck):
        def __init__(self, guard_seconds):
            super().__init__(guard_seconds)
            self._loses = lambda *_: not is_kept

    monkeypatch.setattr(generation, "SpeedCheck", Decided)
    model = decoder(device)
    fast = graphed(model)
    with expect_fallbacks(*(() if is_kept else ["slower"])):
        assert agree(fast, model, prompt(device, new=20)) == (15 if is_kept else 5)
    assert bool(gr.report(fast).graphs) == is_kept


def forget_the_middle(forward):
    @functools.wraps(forward)
    def patched(*args, attention_mask, **kwargs):
        attention_mask = attention_mask.clone()
        attention_mask[:, 2:-3] = 0
        return forward(*args, attention_mask=attention_mask, **kwargs)

    return patched


@pytest.mark.parametrize("where", ["instance", "class", "subclass"])
def test_a_forward_of_the_users_keeps_the_plain_mask(graphed, device, monkeypatch, where):
    model = decoder(device)
    if where == "subclass":
        model.__class__ = type("Windowed", (type(model),), {})
    owner = model.model if where == "instance" else type(model)
    monkeypatch.setattr(owner, "forward", forget_the_middle(owner.forward))
    runs_plainly(graphed(model), model, prompt(device, batch=2), "If it works with a static cache")


def test_a_forward_of_the_users_can_be_vouched_for(graphed, device):
    class Louder(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, **kwargs):
            output = super().forward(input_ids, attention_mask, **kwargs)
            output.logits = output.logits * 2
            return output

    model = Louder(decoder(device).config).to(device).eval()
    runs_plainly(fast := graphed(model), model, prompt(device), "If it works with a static cache")
    model._can_compile_fullgraph = True
    serves(fast, model, device)


def test_dropout_in_attention(graphed, device):
    model = decoder(device, attention_dropout=0.5).train()
    runs_plainly(fast := graphed(model), model, prompt(device), "Call model.eval()")
    serves(fast, model.eval(), device)


def test_a_model_that_counts_positions_in_its_mask(graphed, device):
    model = decoder(device, "OPT", ffn_dim=32, init_std=0.2)
    with expect_fallbacks("generation"):
        assert agree(graphed(model), model, prompt(device), guidance_scale=2.0) == 7


@pytest.mark.parametrize("fix", ["Leave that argument out", "Take the steps under torch.no_grad()"])
def test_steps_in_a_loop_of_the_users(graphed, device, fix):
    class Own(transformers.LlamaForCausalLM):
        def generate(self, ids, options, has_gradients):
            cache = transformers.DynamicCache()
            with torch.set_grad_enabled(has_gradients):
                total = sum(self(each, **{CACHE: cache}, **options)[0] for each in ids.split(1, 1))
            return torch.autograd.grad(total.sum(), [*self.parameters()]) if has_gradients else total

    model, ids = Own(decoder(device).config).to(device).eval(), prompt(device, 8)["input_ids"]
    fast, how = graphed(model), ({}, True) if "no_grad" in fix else ({"return_dict": False}, False)
    with pytest.warns(gr.FallbackWarning, match=re.escape(fix)):
        assert_same(fast.generate(ids, *how), model.generate(ids, *how), tolerance=TOLERANCE)
    assert_same(fast.generate(ids, {}, False), model.generate(ids, {}, False), tolerance=TOLERANCE)
    assert gr.report(fast).replays == 5


def test_a_loop_that_calls_forward_itself(graphed, device):
    class Own(transformers.LlamaForCausalLM):
        @torch.no_grad()
        def generate(self, ids, is_direct):
            return [(self.forward if is_direct else self)(ids, use_cache=False).logits for _ in range(5)]

    fast, ids = graphed(Own(decoder(device).config).to(device).eval()), prompt(device)["input_ids"]
    with pytest.warns(gr.FallbackWarning, match="Call the model itself"):
        want = fast.generate(ids, True)
    assert_same(fast.generate(ids, False), want, tolerance=TOLERANCE)
    assert gr.report(fast).replays


def test_a_hook_that_reaches_the_cache_by_another_way(graphed, device):
    model, request, caches = decoder(device), prompt(device) | DETAILS, []
    hook = model.lm_head.register_forward_hook(
        lambda module, args, output: output + caches[-1].layers[0].keys[:, :, 0].sum()
    )

    def run(model, **options):
        caches.append(transformers.DynamicCache())
        return plain_data(model.generate(**request, **{CACHE: caches[-1]}, **options))

    with pytest.warns(gr.FallbackWarning, match="Use the cache in a logits processor"):
        assert_same(run(graphed(model)), run(model), tolerance=TOLERANCE)
    hook.remove()
    options = {"logits_processor": [lambda ids, scores: scores + caches[-1].layers[0].keys.sum()]}
    assert_same(run(fast := graphed(model), **options), run(model, **options), tolerance=TOLERANCE)
    assert gr.report(fast).replays == 7
