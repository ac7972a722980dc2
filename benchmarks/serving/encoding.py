"""sentence-transformers' `encode` of mixed sentences in batches of 8, on a model of MiniLM-L6's size."""

import importlib.util
import itertools
import random
import statistics
import tempfile
from time import perf_counter

import torch

import graphreplay as gr
from benchmarks import table
from benchmarks.accuracy import TOLERANCES, relative_error
from benchmarks.serving.costs import broken_down

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
WORDS = ["".join(letters) for letters in itertools.product("bdfgklmnprst", "aeiou", "bdfgklmnprst", "aeiou")]
BATCH, WARM_UPS, ROUNDS = 8, 4, 3


def make_model(sizes, device):
    """With random weights, and a tokenizer that needs no download."""
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    with tempfile.TemporaryDirectory() as folder:
        BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
        BertModel(BertConfig(**sizes)).save_pretrained(folder)
        # A folder with only a transformer gets mean pooling.
        return SentenceTransformer(folder, device=device, local_files_only=True)


def make_sentences(count, seed):
    """Of 4 to 64 words. Short ones are the most common."""
    choices = random.Random(seed)
    return [" ".join(choices.choices(WORDS, k=round(2 ** choices.uniform(2, 6)))) for _ in range(count)]


def timed(model, sentences):
    """The embeddings, and the microseconds per batch. `encode` waits for the device itself."""
    start = perf_counter()
    embeddings = model.encode(sentences, batch_size=BATCH)
    return torch.from_numpy(embeddings), 1e6 * (perf_counter() - start) / -(-len(sentences) // BATCH)


def run(name, device, shows_costs=False):
    if importlib.util.find_spec("sentence_transformers") is None:
        print("Skipped: sentence-transformers is not installed.")
        return True
    on_gpu = name == "cuda"
    model = make_model(MINILM if on_gpu else TINY, name)
    fast = gr.graphed(model, buckets="auto", backend=device.graphreplay_backend)
    # Each pass has new sentences, and a last batch that is short.
    passes = [make_sentences(1003 if on_gpu else 83, seed) for seed in range(WARM_UPS + ROUNDS)]
    times, worst = {"eager": [], "graphreplay": []}, 0.0
    for number, sentences in enumerate(passes):
        want, eager = timed(model, sentences)
        with broken_down("The first pass", shows_costs and not number):
            got, graphed = timed(fast, sentences)
        times["eager"].append(eager)
        times["graphreplay"].append(graphed)
        worst = max(worst, relative_error(got, want))

    later = {peer: statistics.median(each[-ROUNDS:]) for peer, each in times.items()}
    print(table.line(["peer", "first pass us", "second pass us", f"after {WARM_UPS} passes us", "speed-up"]))
    print(table.line(["---", *["--:"] * 4]))
    for peer, (first, second, *_) in times.items():
        cells = [f"{each:,.0f}" for each in (first, second, later[peer])]
        print(table.line([peer, *cells, f"{later['eager'] / later[peer]:.2f}x"]))
    report = gr.report(fast)
    print(f"\nTimes are per batch, tokenizing included. Largest error: {worst:.0e}\n{str(report).splitlines()[0]}")
    print(*report.buckets, *report.reasons, sep="\n")
    return worst <= TOLERANCES[model.dtype] and report.replays > 3 * report.eager_calls and not report.reasons
