"""The static caches are kept, grown and freed unseen, and the library's cache is always the plain call's."""

import gc
import weakref

import pytest
import torch
from helpers import assert_same

import graphreplay as gr
from behaviour.generation.shared import (
    CACHE,
    DETAILS,
    TOLERANCE,
    agree,
    contents,
    decoder,
    plain_data,
    prompt,
    serves,
    t5,
    transformers,
)

CACHES = {
    "dynamic": lambda model: transformers.DynamicCache(config=model.config),
    "static": lambda model: transformers.StaticCache(model.config, max_cache_len=48),
}


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("kind", CACHES)
def test_a_chat_goes_on_in_the_users_cache(graphed, device, kind, window):
    model = decoder(device, "Mistral", sliding_window=window)
    fast, turns = graphed(model), [prompt(device, 4)["input_ids"] for _ in range(3)]

    def chat(model, **options):
        cache, ids = CACHES[kind](model), turns[0][:, :0]
        for turn in turns:
            ids = torch.cat([ids, turn], 1)
            ids = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, **{CACHE: cache}, **options
            )
            model.generate(**prompt(device))  # another chat
        return ids, contents(cache)

    assert_same(chat(fast), chat(model, disable_compile=True), tolerance=TOLERANCE)
    assert (gr.report(fast).captures, gr.report(fast).replays) == (1, 3 * (7 + 9) - 2)


@pytest.mark.parametrize("build", [decoder, t5])
@pytest.mark.parametrize("where", ["keyword", "config", "model"])
def test_asking_for_a_static_cache_compiles_nothing(graphed, device, monkeypatch, build, where):
    model = build(device)
    monkeypatch.setattr(type(model), "get_compiled_call", lambda *_: pytest.fail("it compiled"))
    fast, requests = graphed(model), [prompt(device, length) for length in (9, 5)]
    wanted = [
        model.generate(**each, **DETAILS, cache_implementation="static", disable_compile=True) for each in requests
    ]
    options = {"cache_implementation": "static"}
    if where == "model":
        model.generation_config.cache_implementation = options.pop("cache_implementation")
    elif where == "config":
        options = {"generation_config": transformers.GenerationConfig(**options)}
    for request, want in zip(requests, wanted, strict=True):
        assert_same(plain_data(fast.generate(**request, **DETAILS, **options)), plain_data(want), tolerance=TOLERANCE)
    assert (gr.report(fast).captures, gr.report(fast).replays) == (1, 16)
    assert not model.generation_config.disable_compile


def test_a_returned_cache_is_left_alone_by_later_requests(graphed, device):
    model, request = decoder(device), prompt(device) | DETAILS
    fast = graphed(model)
    first = fast.generate(**request)
    serves(fast, model, device)
    assert_same(plain_data(first), plain_data(model.generate(**request)), tolerance=TOLERANCE)


def test_a_processor_may_read_and_edit_the_cache(graphed, device):
    def run(model, request):
        cache, seen = CACHES["dynamic"](model), []

        def processor(ids, scores):
            if ids.shape[1] % 3 == 0:
                seen.append(cache.layers[1].keys)
                cache.layers[0].values = -cache.layers[0].values
            return scores

        return model.generate(**request, **DETAILS, logits_processor=[processor], **{CACHE: cache}).logits, seen

    model, request = decoder(device), prompt(device)
    assert_same(run(fast := graphed(model), request), run(model, request), tolerance=TOLERANCE)
    assert gr.report(fast).replays == 7


def test_an_exception_leaves_the_cache_as_the_plain_call_does(graphed, device):
    def fail(ids, scores):
        if ids.shape[1] == 12:
            raise KeyboardInterrupt
        return scores

    model, request = decoder(device), prompt(device)
    fast, caches = graphed(model), [CACHES["dynamic"](model) for _ in range(2)]
    for each, cache in zip((fast, model), caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            each.generate(**request, logits_processor=[fail], **{CACHE: cache})
    assert_same(*map(contents, caches), tolerance=TOLERANCE)
    serves(fast, model, device)
    assert gr.report(fast).captures == 1


def test_an_earlier_requests_nans_reach_no_later_one(graphed, device):
    model = decoder(device)
    fast = graphed(model)
    embeddings = torch.full((1, 30, model.config.hidden_size), torch.nan, device=device)
    fast.generate(inputs_embeds=embeddings, max_new_tokens=6)
    serves(fast, model, device)
    assert gr.report(fast).captures == 1


def test_the_cache_grows_in_the_middle_of_a_request(graphed, device):
    model = decoder(device)
    fast = graphed(model)
    serves(fast, model, device)
    assert agree(fast, model, prompt(device, 1016, new=20)) == 17
    assert agree(fast, model, prompt(device, 1500)) == 9
    assert gr.report(fast).captures == 2


def test_the_last_position_of_a_model(graphed, device):
    model = decoder(device, "GPT2", bos_token_id=1, n_positions=24)
    assert agree(graphed(model), model, prompt(device, 5, new=20)) == 17


def test_a_longer_source_gets_a_longer_cache(graphed, device):
    model = t5(device)
    fast = graphed(model)
    assert [agree(fast, model, prompt(device, length)) for length in (5, 1030, 40)] == [7, 7, 9]


def test_release_frees_the_caches_and_the_wrapper_frees_the_model(graphed, device):
    model = decoder(device)
    serves(fast := graphed(model), model, device)
    assert gr.report(fast).bytes_held >= 2 * 2 * 1024 * 16 * 4
    gr.release(fast)
    assert (gr.report(fast).bytes_held, gr.report(fast).graphs) == (0, [])
    serves(fast, model, device)
    reference = weakref.ref(model)
    del fast, model
    gc.collect()
    assert reference() is None
