"""Embed batches of any size and length with a pretrained model, graphed, and check the embeddings against eager.

    python examples/embed.py [hub name or folder]

Needs `transformers`. On a GPU it runs in fp16. Without a GPU it runs on the CPU, on the rehearsal backend.
"""

import argparse
import itertools
import sys

import torch
from transformers import AutoModel, AutoTokenizer

import graphreplay as gr

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZES = (1, 3, 2, 5, 7)
LONGEST = 64
PASSES = 3  # The first shows which dimensions vary, and warms up.
TOLERANCES = {torch.float16: 5e-3, torch.float32: 1e-5}
SENTENCES = [
    "The cat fell asleep on the warm windowsill.",
    "Interest rates rose for the third time this year.",
    "Whisk the eggs before you add the flour.",
    "Our train leaves from platform nine at noon.",
    "The goalkeeper saved a penalty in the last minute.",
    "Heavy rain is expected along the coast tonight.",
    "She practises the violin for two hours every morning.",
    "The program crashed because it ran out of memory.",
    "Astronomers found a planet orbiting a nearby star.",
    "A kitten is napping in the sun.",
    "The central bank made borrowing more expensive again.",
    "Beat the yolks, then fold in the dry ingredients.",
    "The express departs from the station at twelve.",
    "A late spot kick was stopped, and the match ended in a draw.",
    "Storms will reach the shore this evening.",
    "He rehearses on the cello daily.",
    "A leak used up all the RAM and killed the process.",
    "The telescope revealed a new world beyond the solar system.",
]


def load(name, device="cpu", dtype=torch.float32):
    return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name, dtype=dtype).to(device).eval()


def tokenize_in_batches(tokenizer, device):
    """Each batch is as long as its longest sentence. Buckets pad the mask with zeros, so their padding is ignored."""
    options = {"padding": True, "max_length": LONGEST, "truncation": True, "return_tensors": "pt"}
    bounds = itertools.pairwise(itertools.accumulate(BATCH_SIZES, initial=0))
    return [tokenizer(SENTENCES[start:end], **options).to(device) for start, end in bounds]


def print_closest_pairs(embeddings):
    half = len(SENTENCES) // 2
    scores, matches = (embeddings[:half] @ embeddings[half:].T).max(dim=1)
    for sentence, score, match in zip(SENTENCES[:half], scores.tolist(), matches.tolist(), strict=True):
        print(f"{score:.2f}  {sentence}  ~  {SENTENCES[half + match]}")


def main(model_name):
    on_gpu = torch.cuda.is_available() and gr.is_supported()
    device, dtype, backend = ("cuda", torch.float16, "cuda") if on_gpu else ("cpu", torch.float32, "rehearsal")
    print(f"Embedding with {model_name} in {dtype}, on the {backend} backend.\n")
    tokenizer, model = load(model_name, device, dtype)

    def embed(batch):
        tokens = model(**batch).last_hidden_state
        mask = batch["attention_mask"].unsqueeze(-1)
        mean = (tokens * mask).sum(dim=1) / mask.sum(dim=1)
        return torch.nn.functional.normalize(mean, dim=-1)

    fast_embed = gr.graphed(embed, backend=backend, buckets="auto")

    batches = tokenize_in_batches(tokenizer, device)
    with torch.no_grad():
        for _ in range(PASSES):
            replays = gr.report(fast_embed).replays
            embeddings = torch.cat([fast_embed(batch) for batch in batches])
        expected = torch.cat([embed(batch) for batch in batches])

    report = gr.report(fast_embed)
    difference = (embeddings - expected).abs().max().item()
    print_closest_pairs(embeddings)
    print(f"\n{report}\n\nLargest difference from eager: {difference:.1e}")
    if not difference <= TOLERANCES[dtype]:
        sys.exit("FAILED: the embeddings differ from eager's.")
    if report.replays - replays < len(batches):
        sys.exit("FAILED: some batches did not replay; the report says why.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="hub name or folder (default: %(default)s)")
    main(parser.parse_args().model)
