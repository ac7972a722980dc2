"""Ordinary Hugging Face models replay: no guard refuses them. They are tiny, and their weights are random."""

import pytest
import torch
from helpers import CALLS, assert_same
from helpers.pytorch import inputs

import graphreplay as gr

transformers = pytest.importorskip("transformers")

VOCABULARY = 50
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
# Under capture these models build a full attention mask, which can select another kernel.
TOLERANCE = 2e-3


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def tokens(device, *shape):
    return torch.randint(1, VOCABULARY, shape, generator=inputs).to(device)


def padded(device, shortest=1):
    lengths = torch.randint(shortest, 9, (3, 1), generator=inputs)
    mask = (torch.arange(8) < lengths).long().to(device)
    return {"input_ids": tokens(device, 3, 8) * mask, "attention_mask": mask}


def bert(device, attention="sdpa"):
    config = transformers.BertConfig(num_hidden_layers=2, attn_implementation=attention, initializer_range=0.2, **SIZES)
    return transformers.BertModel(config).to(device).eval()


def llama(device):
    config = transformers.LlamaConfig(num_hidden_layers=2, num_key_value_heads=1, initializer_range=0.2, **SIZES)
    return transformers.LlamaForCausalLM(config).to(device).eval()


def test_a_batch_encoding_in_and_a_model_output_out(pair, device):
    def embed(batch):
        hidden = (batch["input_ids"] * batch.attention_mask).float()
        return transformers.modeling_outputs.BaseModelOutput(last_hidden_state=hidden, hidden_states=(hidden + 1,))

    result, _ = pair(embed).replays(lambda: (transformers.BatchEncoding(padded(device)),))
    assert result.last_hidden_state is result["last_hidden_state"] is result[0]
    assert result.attentions is None


def test_a_model_output_in_and_a_batch_encoding_out(pair, rand):
    both = pair(lambda output: transformers.BatchEncoding({"pooled": output.last_hidden_state.mean(0) + output[0]}))
    both.replays(lambda: (transformers.modeling_outputs.BaseModelOutput(last_hidden_state=rand()),))


def test_a_batch_encoding_from_a_tokenizer(pair, device):
    tokenizers = pytest.importorskip("tokenizers")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0} | {str(n): n for n in range(1, VOCABULARY)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")

    def make():
        texts = [" ".join(map(str, tokens("cpu", length).tolist())) for length in (5, 3)]
        return (tokenizer(texts, padding=True, return_tensors="pt").to(device),)

    pair(lambda batch: (batch["input_ids"] * batch["attention_mask"]).sum(1)).replays(make)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_bert_with_a_padded_mask(twins, device, attention):
    both = twins(lambda: (bert(device, attention), None), tolerance=TOLERANCE)
    # No padding while it is captured: a plain call drops such a mask, and the graph must not.
    both.replays(lambda: padded(device, shortest=8), calls=6)
    both.replays(lambda: padded(device), calls=4)
    assert both.report.captures == 1


def test_bert_with_its_config_changed(twins, device):
    both = twins(lambda: (model := bert(device), model), tolerance=TOLERANCE)
    both.follows(lambda model: setattr(model.config, "output_hidden_states", True), lambda: padded(device))


def test_llama_decoding_with_a_static_cache(graphed, device):
    model = llama(device)
    fast = graphed(model)
    mine, theirs = (transformers.StaticCache(model.config, max_cache_len=32) for _ in range(2))
    for prompt in (4, 6):
        for length in [prompt] + [1] * CALLS:
            ids, replays = tokens(device, 2, length), gr.report(fast).replays
            got, want = fast(ids, past_key_values=mine), model(ids, past_key_values=theirs)
            assert got.past_key_values is mine
            assert_same(got.logits, want.logits, tolerance=TOLERANCE)
        assert gr.report(fast).replays == replays + 1, gr.report(fast)
        assert_same(mine.layers, theirs.layers, tolerance=TOLERANCE)
        mine.reset()
        theirs.reset()
    assert gr.report(fast).captures == 1


@pytest.mark.falls_back("changing_state")
def test_llama_decoding_with_a_cache_that_grows(graphed, device):
    model = llama(device)
    fast = graphed(model)
    mine, theirs = (transformers.DynamicCache(config=model.config) for _ in range(2))
    for _ in range(CALLS):
        ids = tokens(device, 2, 1)
        got, want = fast(ids, past_key_values=mine), model(ids, past_key_values=theirs)
        assert_same(got.logits, want.logits, tolerance=TOLERANCE)
    assert mine.get_seq_length() == CALLS


def test_generate_reaches_the_graphed_forward(graphed, device):
    model, prompt = llama(device), tokens(device, 1, 4)
    fast = graphed(model)

    def generate(model):
        options = {"do_sample": False, "disable_compile": True, "eos_token_id": None, "pad_token_id": 0}
        cache = transformers.StaticCache(model.config, max_cache_len=32)
        return model.generate(prompt, past_key_values=cache, max_new_tokens=10, **options)

    assert_same(generate(fast), generate(model))
    assert gr.report(fast).replays >= 4, gr.report(fast)
