"""Pickles that an earlier release wrote still open. They name `Gain` and `cube` of test_copying."""

import pickle
import sys
from pathlib import Path

import torch
from helpers import CALLS, assert_same, counts

from . import test_copying


def test_wrappers_and_an_instance_whose_method_had_run(graphed, backend, rand, monkeypatch):
    monkeypatch.setenv("GRAPHREPLAY_BACKEND", backend)
    monkeypatch.setitem(sys.modules, "behaviour.test_copying", test_copying)
    stored = pickle.loads((Path(__file__).parent / "stored" / "wrappers-17a59c3.pickle").read_bytes())
    for fast, plain, warmup in [
        (stored["instance"].apply, lambda x: x * 3.0, 2),
        (stored["method"], lambda x: x * 5.0, 2),
        (stored["function"], lambda x: x**3, 4),
        (stored["module"], torch.nn.Softsign(), 2),
    ]:
        for _ in range(CALLS):
            assert_same(fast(x := rand()), plain(x))
        assert counts(fast) == (1, CALLS - warmup, warmup)
    assert vars(stored["instance"]) == {"gain": 3.0}
