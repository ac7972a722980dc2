"""Rehearsal and a GPU give each program the same verdict, apart from the differences that docs/rehearsal.md lists."""

import itertools
import math
import random
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.pytorch import randn
from torch import distributions, linalg, nn
from torch.nn import functional

import graphreplay as gr


def indices(x, count=4):
    return (x.flatten()[:count].abs() * 9).long() % 4


def positive(x):
    return x @ x.T + torch.eye(4, device=x.device)


OPS = {
    "bincount": lambda x: indices(x).bincount(minlength=4),
    "histc": lambda x: x.histc(4, -1, 1),
    "histc without limits": lambda x: x.histc(4),
    "median": lambda x: (x.median(), x.median(1)),
    "nanmedian": lambda x: x.nanmedian(),
    "mode": lambda x: x.round().mode(1),
    "kthvalue": lambda x: x.kthvalue(2),
    "quantile": lambda x: x.quantile(0.3),
    "cov": lambda x: x.cov(),
    "corrcoef": lambda x: x.corrcoef(),
    "isin": lambda x: torch.isin(indices(x, 16), indices(x, 2)),
    "searchsorted": lambda x: torch.searchsorted(x.sort().values, x),
    "bucketize": lambda x: torch.bucketize(x, x[0].sort().values),
    "unique": lambda x: indices(x).unique().sum(),
    "masked_select": lambda x: x.masked_select(x > 0).sum(),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x * 2),
    "assignment through a mask": lambda x: x.clone().index_put_((x > 0,), torch.tensor(1.0)),
    "repeat_interleave": lambda x: x.repeat_interleave(indices(x), 0).sum(),
    "repeat_interleave by a number": lambda x: x.repeat_interleave(2, 0),
    "one_hot": lambda x: functional.one_hot(indices(x), 4),
    "one_hot without a size": lambda x: functional.one_hot(indices(x)).sum(),
    "index_put that accumulates": lambda x: x.index_put((indices(x),), x, accumulate=True),
    "put": lambda x: x.put(indices(x), x[0], accumulate=True),
    "take": lambda x: x.take(indices(x)),
    "embedding with max_norm": lambda x: functional.embedding(indices(x), x * 1, max_norm=1.0),
    "embedding_bag": lambda x: functional.embedding_bag(indices(x).view(2, 2), x),
    "multinomial": lambda x: (x.softmax(1).multinomial(1), x.softmax(1).multinomial(2, replacement=True)),
    "poisson": lambda x: torch.poisson(x.abs()),
    "bernoulli": lambda x: x.sigmoid().bernoulli(),
    "randperm": lambda x: x[torch.randperm(4, device=x.device)],
    "gamma": lambda x: distributions.Gamma(x.abs() + 1, 1.0, validate_args=True).sample(),
    "binomial": lambda x: distributions.Binomial(5, x.sigmoid(), validate_args=True).sample(),
    "multivariate normal": lambda x: distributions.MultivariateNormal(x, positive(x), validate_args=False).rsample(),
    "cdist": lambda x: torch.cdist(x, x + 1),
    "det": lambda x: (linalg.det(x), linalg.slogdet(x)),
    "inv": lambda x: linalg.inv(positive(x)),
    "solve": lambda x: linalg.solve(positive(x), x),
    "solve_triangular": lambda x: linalg.solve_triangular(positive(x).tril(), x, upper=False),
    "cholesky": lambda x: linalg.cholesky(positive(x)),
    "cholesky_solve": lambda x: torch.cholesky_solve(x, positive(x).tril()),
    "lu_factor": lambda x: linalg.lu_factor(positive(x)),
    "qr": lambda x: linalg.qr(x),
    "svd": lambda x: linalg.svdvals(x),
    "eigh": lambda x: linalg.eigvalsh(positive(x)),
    "pinv": lambda x: linalg.pinv(x),
    "lstsq": lambda x: linalg.lstsq(x, x).solution,
    "matrix_exp": lambda x: linalg.matrix_exp(x),
    "matrix_power": lambda x: linalg.matrix_power(x, 3),
    "fft": lambda x: torch.fft.rfft(x).abs(),
    "affine_grid": lambda x: functional.affine_grid(x[None, :2, :3], [1, 1, 4, 4], align_corners=False),
    "gaussian_nll_loss": lambda x: functional.gaussian_nll_loss(x, x + 1, x.abs()),
    "binary_cross_entropy": lambda x: functional.binary_cross_entropy(x.sigmoid(), x.tanh().abs()),
    "tril_indices": lambda x: x[tuple(torch.tril_indices(4, 4, device=x.device))],
    "linspace between tensors": lambda x: torch.linspace(x.min(), x.max(), 3, device=x.device),
    "index by a tensor with no axes": lambda x: x[indices(x)[0]] * 2,
    "fill by a tensor": lambda x: x.masked_fill(x > 0, x.mean()),
    "index list": lambda x: x[:, [0, 2]],
    "item": lambda x: x.sum().item(),
    "item as text": lambda x: str(x.sum().item()),
    "branch": lambda x: x + 1 if x.abs().sum() > 0 else x,
    "tolist": lambda x: (x * 2).tolist(),
    "cpu": lambda x: (x * 2).cpu(),
    "numpy": lambda x: (x * 2).cpu().numpy(),
    "math on a read": lambda x: x * math.tanh(x.sum().item()),
    "host random number": lambda x: x * random.random(),
    "clock": lambda x: x * (time.time() > 0),
    "random tensor on the CPU": lambda x: x + torch.rand(4).to(x.device),
    "numpy of an argument": lambda x: (x + 1, x.cpu().numpy()),
    "sparse": lambda x: x.to_sparse().sum(),
}


def training(kind, prepare=lambda optimizer: optimizer, **options):
    def build(device):
        model = nn.Linear(4, 4).to(device)
        optimizer = prepare(kind(model.parameters(), 0.01, **options))
        return lambda x: (optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step())

    return build


def with_state(step, make):
    def build(device):
        state = SimpleNamespace(**make())
        return lambda x: step(state, x)

    return build


def counting(state, x):
    state.n += 1
    return x * state.n


PROGRAMS = {
    **{name: lambda device, function=function: function for name, function in OPS.items()},
    **{name: training(getattr(torch.optim, name)) for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")},
    "fused Adam": training(torch.optim.Adam, fused=True),
    "capturable Adam": training(torch.optim.Adam, gr.capturable),
    "counter": with_state(counting, lambda: {"n": 0}),
    "counter in a CPU tensor": with_state(lambda state, x: x * state.n.add_(1), lambda: {"n": torch.zeros(())}),
    "CPU tensor": with_state(lambda state, x: x + state.mean.to(x.device), lambda: {"mean": torch.ones(4)}),
    "NumPy array": with_state(lambda state, x: x + torch.tensor(state.mean).to(x), lambda: {"mean": np.ones(4)}),
    "iterator": with_state(lambda state, x: x * next(state.n), lambda: {"n": itertools.count()}),
    "eager function with a CPU result": lambda device: lambda x: x + gr.eager(lambda y: y.cpu() * 2)(x).to(device),
}
# With words from their rows in the docs.
DIFFERENCES = {
    "random tensor on the CPU": "random numbers drawn on the CPU",
    "counter in a CPU tensor": "a write to a CPU tensor",
    "eager function with a CPU result": "returns a CPU tensor",
    "numpy of an argument": "`numpy()` of an argument",
}


def replays(build, device):
    fast = gr.graphed(build(device), backend="cuda" if device == "cuda" else "rehearsal")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(8):
            fast(randn(device, 4, 4))
    return gr.report(fast)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_both_replay_or_both_fall_back(name):
    rehearsed, real = (replays(PROGRAMS[name], device) for device in ("cpu", "cuda"))
    assert (bool(rehearsed.replays) != bool(real.replays)) == (name in DIFFERENCES), f"{rehearsed}\n{real}"


@pytest.mark.parametrize("words", DIFFERENCES.values())
def test_the_docs_list_each_difference(words):
    assert words in (Path(__file__).parents[3] / "docs" / "rehearsal.md").read_text(encoding="utf-8")
