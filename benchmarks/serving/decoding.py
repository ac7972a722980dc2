"""Greedy decoding with a static cache after a 16-token prompt, beside a decode graph by hand."""

import statistics
from time import perf_counter

import torch

import graphreplay as gr
from benchmarks import table
from benchmarks.peers import start_by_hand
from benchmarks.workloads import frozen, llama_model

ROUNDS, WARM_UP = 3, 4


def run(name, device):
    from transformers import StaticCache

    on_gpu = name == "cuda"
    model = frozen(llama_model(layers=30 if on_gpu else 1, use_cache=True), name)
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
    plain_tokens, plain_rate = decode(step, prompts[0], min(steps, 20))

    print(table.line(["peer", "tokens per second"]), table.line(["---", "--:"]), sep="\n")
    print(table.line(["eager", f"{plain_rate:,.0f}"]))
    for peer in peers:
        print(table.line([peer, f"{statistics.median(each[peer][1] for each in rounds):,.0f}"]))
    report = gr.report(peers["graphreplay"])
    print(f"\n{report}")
    agrees = torch.equal(rounds[0]["graphreplay"][0][:, : plain_tokens.shape[1]], plain_tokens)
    agrees &= all(torch.equal(each["graphreplay"][0], tokens) for each in rounds for tokens, _ in each.values())
    print(f"The peers' tokens {'are the same' if agrees else 'DIFFER'}.")
    return agrees and report.replays >= ROUNDS * steps
