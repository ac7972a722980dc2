"""A small transformer, eager against graphed: are the results the same, and how long does a call take?"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import graphreplay as gr

VOCABULARY = 1000
TOKENS = 16
WIDTH = 128
HEADS = 4
LAYERS = 4
CALLS = 50
TOLERANCE = 1e-4


class TransformerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.to_qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge_heads(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


def build_transformer() -> nn.Module:
    blocks = [TransformerBlock() for _ in range(LAYERS)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))


def run_timed(model: Callable[[Tensor], Tensor], inputs: list[Tensor]) -> tuple[Tensor, float]:
    """Return all the results, and the median microseconds from a call until its result is ready."""
    results, seconds = [], []
    for tokens in inputs:
        start = time.perf_counter()
        results.append(model(tokens))
        if tokens.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return torch.stack(results), statistics.median(seconds) * 1e6


def main() -> int:
    """Run the demo and return its exit status."""
    on_gpu = torch.cuda.is_available() and gr.is_supported()
    device = "cuda" if on_gpu else "cpu"
    if on_gpu:
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        print("No usable GPU, so this is a rehearsal: the same capture and replay, on the CPU.")
    print(f"A {LAYERS}-layer transformer, called on {CALLS} different inputs of {TOKENS} tokens.\n")

    torch.manual_seed(0)
    model = build_transformer().to(device).eval()
    fast = gr.graphed(model, backend="cuda" if on_gpu else "rehearsal")
    inputs = [torch.randint(VOCABULARY, (1, TOKENS), device=device) for _ in range(CALLS)]
    with torch.no_grad():
        expected, eager_time = run_timed(model, inputs)
        actual, graphed_time = run_timed(fast, inputs)

    report = gr.report(fast)
    difference = (actual - expected).abs().max().item()
    print(f"{report}\n")
    print(f"eager    {eager_time:8.0f} microseconds a call")
    print(f"graphed  {graphed_time:8.0f} microseconds a call")
    print(f"largest difference between their results: {difference:.1e}\n")

    # Written so that a NaN fails too.
    if not difference <= TOLERANCE:
        print(f"FAILED: the results differ by more than {TOLERANCE:.0e}.", file=sys.stderr)
        return 1
    if report.replays <= report.eager_calls:
        print(f"FAILED: only {report.replays} of {CALLS} calls replayed; the report says why.", file=sys.stderr)
        return 1
    if on_gpu:
        print(f"The results match, and graphed runs at {eager_time / graphed_time:.1f}x the speed of eager.")
    else:
        print("The results match. A rehearsal claims no speed-up: these times say nothing about a GPU.")
    return 0
