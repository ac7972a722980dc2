"""Tiny models with random weights, and the comparison of a request with the plain one."""

import inspect

import pytest
import torch
from helpers import assert_same
from helpers.pytorch import inputs

import graphreplay as gr

transformers = pytest.importorskip("transformers")

VOCABULARY, TOLERANCE = 96, 2e-3
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2, "eos_token_id": None, "pad_token_id": 0}
DETAILS = {"output_logits": True, "return_dict_in_generate": True}
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaForCausalLM.forward).parameters else "past_key_values"


def decoder(device, family="Llama", **more):
    config = getattr(transformers, f"{family}Config")(**(SIZES | {"num_key_value_heads": 1} | more))
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def t5(device):
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    return transformers.T5ForConditionalGeneration(config).to(device).eval()


def prompt(device, length=5, batch=1, new=10):
    """Rows after the first are padded on the left."""
    ids = torch.randint(2, VOCABULARY, (batch, length), generator=inputs)
    mask = (torch.arange(length) >= torch.arange(batch)[:, None].clamp(max=length - 1)).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device), "max_new_tokens": new}


def contents(cache):
    if isinstance(cache, transformers.EncoderDecoderCache):
        return contents(cache.self_attention_cache), contents(cache.cross_attention_cache)
    return type(cache), [(type(each), contents_of_layer(each)) for each in cache.layers]


def contents_of_layer(layer):
    if hasattr(layer, "conv_states"):
        return layer.conv_states, layer.recurrent_states
    return int(layer.get_seq_length()), layer.keys, layer.values


def plain_data(output):
    if isinstance(output, torch.Tensor):
        return output
    return {name: contents(each) if isinstance(each, transformers.Cache) else each for name, each in output.items()}


def agree(fast, model, request, **options):
    """Both take the request. Returns how many steps replayed."""
    before, results = gr.report(fast).replays, []
    for each in (fast, model):
        torch.manual_seed(3)
        results.append(plain_data(each.generate(**request, **(DETAILS | options))))
    assert_same(*results, tolerance=TOLERANCE)
    return gr.report(fast).replays - before


def serves(fast, model, device, batch=1, **options):
    """After the first request, every step replays."""
    replays = [agree(fast, model, prompt(device, length, batch), **options) for length in (5, 12, 1)]
    assert replays[1:] == [9, 9], gr.report(fast)
