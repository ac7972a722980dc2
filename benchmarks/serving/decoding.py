"""Greedy decoding with a static cache after a 16-token prompt, beside a decode graph by hand."""

import statistics
from time import perf_counter

import torch

import graphreplay as gr
from benchmarks import table
from benchmarks.accuracy import TOLERANCES
from benchmarks.peers import start_by_hand
from benchmarks.workloads import llama_model

ROUNDS, WARM_UP = 3, 4


def run(name, device):
    from transformers import StaticCache

    on_gpu = name == "cuda"
    model = llama_model(name, num_hidden_layers=30 if on_gpu else 1)
    cache, steps = StaticCache(model.config, max_cache_len=1024), 200 if on_gpu else 4

    def step(ids):
        return model(ids, past_key_values=cache).logits[:, -1:].argmax(-1)

    def decode(call, prompt, count):
        """The tokens, and how many there were per second."""
        cache.reset()
        tokens = [step(prompt)]
        device.synchronize()
        start = perf_counter()
        for _ in range(count):
            tokens.append(call(tokens[-1]))
        device.synchronize()
        return torch.cat(tokens, 1), count / (perf_counter() - start)

    prompts = torch.randint(0, 30000, (ROUNDS + 1, 1, 16), device=name)
    peers = {"graphreplay": gr.graphed(step, backend=device.graphreplay_backend)}
    decode(peers["graphreplay"], prompts[-1], WARM_UP)
    if on_gpu:
        peers["by hand"] = start_by_hand(step, prompts[-1].split(1, dim=1), device).call
    rounds = [{peer: decode(call, prompt, steps) for peer, call in peers.items()} for prompt in prompts[:ROUNDS]]
    _, plain_rate = decode(step, prompts[0], min(steps, 20))

    def shortfall(prompt, tokens):
        """How far below the best logit of one plain pass the chosen ones lie, at worst, as a share of it."""
        logits = model(torch.cat([prompt, tokens[:, :-1]], 1), use_cache=False).logits[:, -tokens.shape[1] :].float()
        return (1 - logits.gather(-1, tokens[..., None])[..., 0] / logits.amax(-1)).max().item()

    # Random weights give near ties, so a rounding can change a token, and with it all that follow.
    worst = {peer: max(shortfall(p, each[peer][0]) for p, each in zip(prompts, rounds, strict=False)) for peer in peers}
    print(table.line(["peer", "tokens per second", "largest shortfall"]), table.line(["---", "--:", "--:"]), sep="\n")
    print(table.line(["eager", f"{plain_rate:,.0f}", ""]))
    for peer in peers:
        print(table.line([peer, f"{statistics.median(each[peer][1] for each in rounds):,.0f}", f"{worst[peer]:.0e}"]))
    report = gr.report(peers["graphreplay"])
    print(f"\n{report}")
    return max(worst.values()) <= TOLERANCES[model.dtype] and report.replays >= ROUNDS * steps
