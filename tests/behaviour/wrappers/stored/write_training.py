"""Writes the training files in this folder. Run it with the code of the commit that they are named after:

    mkdir old && git archive 17a59c3 src | tar -x -C old && PYTHONPATH=old/src python write_training.py 17a59c3

Files that are already here stand for what users have on disk, so never write one again.
"""

import functools
import os
import pickle
import sys
from pathlib import Path

import torch
from torch import nn, optim

import graphreplay as gr

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9),
    "AdamW": functools.partial(optim.AdamW, lr=0.01),
    "RMSprop": functools.partial(optim.RMSprop, lr=0.01),
}


def start(name, device, prepare):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
    optimizer = prepare(OPTIMIZERS[name](model.parameters()))
    return model, optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)


def train(name):
    """A graphed model, its optimizer and its scheduler, after some steps that replayed."""
    model, optimizer, scheduler = start(name, "cpu", gr.capturable)
    fast = gr.graphed(model, warmup=1, pool=gr.Pool())
    for x in torch.randn(5, 3, 4):
        optimizer.zero_grad()
        fast(x).square().mean().backward()
        optimizer.step()
        scheduler.step()
    assert gr.report(fast).replays
    return fast, optimizer, scheduler


def main(commit):
    os.environ["GRAPHREPLAY_BACKEND"] = "rehearsal"
    torch.manual_seed(0)
    folder, runs = Path(__file__).parent, {name: train(name) for name in OPTIMIZERS}
    torch.save(runs, folder / f"objects-{commit}.pt")
    state_dicts = {name: [part.state_dict() for part in parts] for name, parts in runs.items()}
    torch.save(state_dicts, folder / f"state_dicts-{commit}.pt")
    buckets = gr.Buckets({"n": (4, 8)}, {"input": "n ..."}, "n _", {"input": 1.0})
    padded = gr.graphed(nn.Softsign(), buckets=buckets, pool=gr.Pool())
    (folder / f"buckets-{commit}.pickle").write_bytes(pickle.dumps(padded))


if __name__ == "__main__":
    main(sys.argv[1])
