"""Running a library's own loop twice, plainly and with one line added, and comparing all that it gives."""

import random

import numpy as np
import torch

import graphreplay as gr
from helpers.comparison import assert_same


def compare_runs(run, graphed, tolerance=None):
    """`run(wrap)` calls `wrap` once, and returns its results. Returns the report of what was wrapped."""
    wrappers, results = [], []

    def wrap(target):
        wrappers.append(graphed(target))
        return wrappers[-1]

    for each in (lambda target: target, wrap):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        results.append(run(each))
    assert_same(results[1], results[0], tolerance=tolerance)
    (wrapper,) = wrappers
    return gr.report(wrapper)


def assert_mostly_replays(report, share):
    assert report.replays >= share * (report.replays + report.eager_calls), report
    assert report.replays and not report.reasons, report
