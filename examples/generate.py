"""Greedy decoding with a static cache, in a hand-written loop and with `generate`, each checked against eager.

    python examples/generate.py [hub name or folder]

Needs `transformers`. With `random-llama` as the name, it makes a Llama with random weights and downloads nothing.
Without a GPU it runs on the CPU, on the rehearsal backend.
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, StaticCache

import graphreplay as gr

DEFAULT_MODEL = "distilbert/distilgpt2"
RANDOM_LLAMA = "random-llama"
PROMPTS = ["The quickest way to the station is", "Once upon a time,", "A graph of kernels runs faster because it"]
NEW_TOKENS, CACHE_LENGTH = 24, 96


def load(name):
    """The model, and functions from text to tokens and back."""
    if name != RANDOM_LLAMA:
        tokenizer = AutoTokenizer.from_pretrained(name)
        return AutoModelForCausalLM.from_pretrained(name), tokenizer.encode, tokenizer.decode
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=4, initializer_range=0.1, eos_token_id=None, **sizes)
    return AutoModelForCausalLM.from_config(config), lambda text: list(text.encode()), lambda ids: bytes(ids).hex()


def by_loop(model, cache, prompt):
    cache.reset()
    tokens, ids = [], prompt
    for _ in range(NEW_TOKENS):
        ids = model(ids, past_key_values=cache).logits[:, -1:].argmax(-1)
        tokens.append(ids)
    return torch.cat(tokens, dim=1)


def by_generate(model, cache, prompt):
    cache.reset()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    # On a GPU, a static cache would otherwise make `generate` call torch.compile.
    options = {"do_sample": False, "disable_compile": True, "pad_token_id": 0, **lengths}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), past_key_values=cache, **options)
    return tokens[:, prompt.shape[1] :]


@torch.no_grad()
def main(model_name):
    on_gpu = torch.cuda.is_available() and gr.is_supported()
    device, backend = ("cuda", "cuda") if on_gpu else ("cpu", "rehearsal")
    model, encode, decode = load(model_name)
    model = model.to(device).eval()
    prompts = [torch.tensor([encode(text)], device=device) for text in PROMPTS]

    for method in (by_loop, by_generate):
        print(f"\n{method.__name__} with {model_name}, on the {backend} backend:")
        fast = gr.graphed(model, backend=backend)
        cache, plain_cache = (StaticCache(model.config, max_cache_len=CACHE_LENGTH) for _ in range(2))
        for text, prompt in zip(PROMPTS, prompts, strict=True):
            tokens = method(fast, cache, prompt)
            print(f"  {text}|{decode(tokens[0].tolist())!r}")
            if not torch.equal(tokens, method(model, plain_cache, prompt)):
                sys.exit("FAILED: the tokens differ from eager's.")
        report = gr.report(fast)
        print(report)
        # Each prompt has a different length, so its first pass runs eagerly. So do the decode step's warm-up calls.
        if report.eager_calls > len(PROMPTS) + 4:
            sys.exit("FAILED: some decode steps did not replay; the report says why.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="hub name or folder (default: %(default)s)")
    main(parser.parse_args().model)
