"""The stock `generate`: 64 new tokens after prompts whose lengths differ. Exits with 1 if a result is wrong.

Each peer first serves a few requests, and then they take turns on the same ones.
"""

import argparse
import copy
import statistics
import sys
from time import perf_counter

import torch

import graphreplay as gr
from benchmarks import table
from benchmarks.accuracy import TOLERANCES
from benchmarks.devices import DEVICES
from benchmarks.results import installed_versions
from benchmarks.workloads import llama_model

LENGTHS, UNSEEN_LENGTHS, ROUNDS = (21, 12, 17), (9, 33, 58, 120, 300), 3
# The speed-up that each peer is to have over others.
TARGETS = [("graphreplay", "plain", 7.0), ("graphreplay", "compiled static cache", 1.3)]
TARGETS += [('optimize="fast"', "compiled static cache", 2.0)]
MOST_FIRST_REQUEST_S = 8.0


def t5_model(name):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(decoder_start_token_id=0, eos_token_id=None, num_layers=6 if name == "cuda" else 1)
    return T5ForConditionalGeneration(config).to(name).eval()


def llama(name):
    return llama_model(name, num_hidden_layers=30 if name == "cuda" else 1, eos_token_id=None, pad_token_id=0)


def shortfall(model, prompt, tokens):
    """How far below the best logit of one plain pass the chosen ones lie, at worst, as a share of it.

    Random weights give near ties, so a rounding can change a token, and with it all that follow.
    """
    if model.config.is_encoder_decoder:
        logits, chosen = model(prompt, decoder_input_ids=tokens[:, :-1]).logits, tokens[:, 1:]
    else:
        logits, chosen = model(tokens[:, :-1]).logits[:, prompt.shape[1] - 1 :], tokens[:, prompt.shape[1] :]
    return (1 - logits.gather(-1, chosen[..., None])[..., 0].float() / logits.amax(-1)).max().item()


@torch.no_grad()
def measure(model, name, batch, with_compiled):
    device, new_tokens = DEVICES[name], 64 if name == "cuda" else 6

    def request(generate, length):
        prompt = torch.randint(1, 30000, (batch, length), device=name)
        device.synchronize()
        start = perf_counter()
        tokens = generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens)
        device.synchronize()
        return perf_counter() - start, (prompt, tokens)

    wrappers = {
        peer: gr.graphed(model, backend=device.graphreplay_backend, optimize=optimize)
        for peer, optimize in (("graphreplay", True), ('optimize="fast"', "fast"))
    }
    peers = {peer: each.generate for peer, each in wrappers.items()} | {"plain": model.generate}
    if with_compiled:
        static = copy.deepcopy(model)
        static.generation_config.cache_implementation = "static"
        peers["compiled static cache"] = static.generate
    model(torch.ones(1, 3, dtype=torch.long, device=name), labels=torch.ones(1, 3, dtype=torch.long, device=name))
    warm_up = {peer: [request(each, n)[0] for n in LENGTHS] for peer, each in peers.items()}
    runs = {peer: [] for peer in peers}
    for length in LENGTHS * ROUNDS:
        for peer, generate in peers.items():
            if peer != "plain" or len(runs[peer]) < len(LENGTHS):
                runs[peer].append(request(generate, length))
    # Each gets lengths of its own, since cuDNN keeps the plan that it builds for one.
    unseen = {peer: [request(peers[peer], n + i)[0] for n in UNSEEN_LENGTHS] for i, peer in enumerate(wrappers)}

    seconds = {peer: statistics.median(each for each, _ in found) for peer, found in runs.items()}
    worst = {peer: max(shortfall(model, *each) for _, each in found) for peer, found in runs.items()}
    titles = [
        "peer",
        "tokens per second",
        "first request, s",
        "slowest request of a new length, ms",
        "largest shortfall",
    ]
    print(table.line(titles), table.line(["---", *["--:"] * 4]), sep="\n")
    for peer in peers:
        rate, slowest = batch * new_tokens / seconds[peer], f"{max(unseen[peer]) * 1e3:,.0f}" if peer in unseen else ""
        print(table.line([peer, f"{rate:,.0f}", f"{warm_up[peer][0]:.1f}", slowest, f"{worst[peer]:.0e}"]))
    reports = [gr.report(each) for each in wrappers.values()]
    print("", *reports, sep="\n", flush=True)
    # The first use of torch.compile patches nn.Module, which costs the others a second capture.
    replayed = all(each.replays > 3 * each.eager_calls and each.captures <= 1 + with_compiled for each in reports)
    return seconds, warm_up, replayed and max(worst.values()) <= TOLERANCES[model.dtype]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--model", choices=["llama", "t5"], default="llama")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--no-compiled", action="store_true", help="leave out the peer that takes a minute to compile")
    parser.add_argument("--device", choices=DEVICES, default="cuda", help="cpu is a smoke run of the benchmark itself")
    options = parser.parse_args()
    model = {"llama": llama, "t5": t5_model}[options.model](options.device)
    seconds, warm_up, is_right = measure(model, options.device, options.batch, not options.no_compiled)
    if (options.model, options.batch, options.device) == ("llama", 1, "cuda"):
        for peer, other, target in (each for each in TARGETS if each[1] in seconds):
            print(f"{peer} over {other}: {seconds[other] / seconds[peer]:.2f}x, for a target of {target}x")
        print(f"first request: {warm_up['graphreplay'][0]:.1f} s, for a target of at most {MOST_FIRST_REQUEST_S} s")
    print(table.environment(DEVICES[options.device].describe() | {"versions": installed_versions()}))
    return 0 if is_right else "FAILED: a token is wrong, or steps did not replay"


if __name__ == "__main__":
    sys.exit(main())
