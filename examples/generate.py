"""The stock `generate` of a language model with one line added, checked against the plain model.

    python examples/generate.py [hub name or folder]

Needs `transformers`. With `random-llama` as the name, it makes a Llama with random weights and downloads nothing.
Without a GPU it runs on the CPU, on the rehearsal backend.
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import graphreplay as gr

DEFAULT_MODEL = "distilbert/distilgpt2"
RANDOM_LLAMA = "random-llama"
PROMPTS = ["The quickest way to the station is", "Once upon a time,", "A graph of kernels runs faster because it"]
NEW_TOKENS = 24


def load(name):
    """The model, and functions from text to tokens and back."""
    if name != RANDOM_LLAMA:
        tokenizer = AutoTokenizer.from_pretrained(name)
        return AutoModelForCausalLM.from_pretrained(name), tokenizer.encode, tokenizer.decode
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=4, initializer_range=0.1, eos_token_id=None, **sizes)
    return AutoModelForCausalLM.from_config(config), lambda text: list(text.encode()), lambda ids: bytes(ids).hex()


def main(model_name):
    on_gpu = torch.cuda.is_available() and gr.is_supported()
    device, backend = ("cuda", "cuda") if on_gpu else ("cpu", "rehearsal")
    model, encode, decode = load(model_name)
    model = model.to(device).eval()
    fast = gr.graphed(model, backend=backend)

    for text in PROMPTS:
        prompt = torch.tensor([encode(text)], device=device)
        tokens = fast.generate(prompt, max_new_tokens=NEW_TOKENS)
        print(f"{text}|{decode(tokens[0, prompt.shape[1] :].tolist())!r}")
        if not torch.equal(tokens, model.generate(prompt, max_new_tokens=NEW_TOKENS)):
            sys.exit("FAILED: the tokens differ from eager's.")
    report = gr.report(fast)
    print(report)
    if report.replays <= report.eager_calls:
        sys.exit("FAILED: the decoding steps did not replay; the report says why.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="hub name or folder (default: %(default)s)")
    main(parser.parse_args().model)
