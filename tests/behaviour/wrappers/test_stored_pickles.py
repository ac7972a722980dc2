"""Pickles and checkpoints that commit 17a59c3 wrote still open, and training goes on from them."""

import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import CALLS, assert_replays, assert_same, counts
from helpers.loops import STEPS, replays, unwrapped, whole_step

import graphreplay as gr

from . import test_copying
from .stored.write_training import OPTIMIZERS, start

pytestmark = pytest.mark.usefixtures("backend_in_environment")

STORED = Path(__file__).with_name("stored")
MODULES = {
    "function.wrapper",
    "function.options",
    "function.serving.buckets",
    "function.serving.specs",
    "frameworks.torch.module",
    "frameworks.torch.training.groups",
    "graph.pool",
}


def from_state_dicts(name, device, prepare):
    parts = start(name, device, prepare)
    stored = torch.load(STORED / "state_dicts-17a59c3.pt", weights_only=True)[name]
    for part, state_dict in zip(parts, stored, strict=True):
        part.load_state_dict(state_dict)
    return parts


def steps(step, model, optimizer, scheduler, batches):
    for x in batches:
        yield step(x), dict(model.state_dict()), optimizer.param_groups[0]["lr"]
        scheduler.step()


@pytest.mark.parametrize("device", ["cpu"])
def test_the_files_cover_the_modules_that_pickles_name(device):
    contents = b" ".join(each.read_bytes() for each in STORED.glob("*-17a59c3.*"))
    assert {each.decode() for each in re.findall(rb"graphreplay\.([a-z_.]+)", contents)} == MODULES


def test_wrappers_and_an_instance_whose_method_had_run(rand, monkeypatch):
    # The file names `Gain` and `cube` by the module that they had then.
    monkeypatch.setitem(sys.modules, "behaviour.test_copying", test_copying)
    stored = pickle.loads((STORED / "wrappers-17a59c3.pickle").read_bytes())
    for fast, plain, warmup in [
        (stored["instance"].apply, lambda x: x * 3.0, 2),
        (stored["method"], lambda x: x * 5.0, 2),
        (stored["function"], lambda x: x**3, 4),
        (stored["module"], torch.nn.Softsign(), 2),
    ]:
        assert_replays(fast, plain, rand)
        assert counts(fast) == (1, CALLS - warmup, warmup)
    assert vars(stored["instance"]) == {"gain": 3.0}


def test_a_wrapper_with_buckets_and_a_pool(rand):
    fast = pickle.loads((STORED / "buckets-17a59c3.pickle").read_bytes())
    for rows in (5, 6, 7, 8) * 2:
        assert_same(fast(x := rand(rows, 4)), torch.nn.functional.softsign(x))
    assert counts(fast) == (1, 6, 2)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_from_state_dicts(graphed, device, rand, name):
    def loop(wrap):
        parts = from_state_dicts(name, device, unwrapped if wrap is unwrapped else gr.capturable)
        return steps(wrap(whole_step(*parts[:2])), *parts, [rand() for _ in range(STEPS)])

    assert replays(graphed, loop, tolerance=1e-4).captures == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("whole", [True, False], ids=["graphed step", "graphed module"])
@pytest.mark.parametrize("device", ["cpu"])  # A pickled optimizer is set up for the device that it was saved on.
def test_training_goes_on_from_whole_objects(graphed, device, rand, name, whole):
    """The stock optimizer that they are compared with starts from the same run's state dicts."""
    stored = torch.load(STORED / "objects-17a59c3.pt", weights_only=False)[name]
    stock = from_state_dicts(name, device, unwrapped)
    step, stock_step = whole_step(*stored[:2]), whole_step(*stock[:2])
    step = graphed(step) if whole else step
    batches = [rand() for _ in range(STEPS)]
    got, want = steps(step, *stored, batches), steps(stock_step, *stock, batches)
    for ours, theirs in zip(got, want, strict=True):
        assert_same(ours, theirs, tolerance=1e-4)
    report = gr.report(step if whole else stored[0])
    assert (report.captures, report.reasons) == (1, []) and report.replays >= STEPS - 3, report
