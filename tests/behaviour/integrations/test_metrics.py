"""The metrics of torchmetrics, over epochs that each end with a reset."""

import pytest
import torch
from helpers.whole_runs import assert_mostly_replays, compare_runs

torchmetrics = pytest.importorskip("torchmetrics")

TASK = {"task": "multiclass", "num_classes": 4}


def classes(device):
    return torch.randn(16, 4, device=device), torch.randint(4, (16,), device=device)


def numbers(device):
    return torch.rand(2, 16, device=device).unbind()


def truths(device):
    return torch.rand(16, device=device), torch.randint(2, (16,), device=device)


def collection():
    scores = [kind(**TASK, average="macro") for kind in (torchmetrics.F1Score, torchmetrics.Recall)]
    return torchmetrics.MetricCollection([*scores, torchmetrics.ConfusionMatrix(**TASK)])


METRICS = {
    "accuracy": (lambda: torchmetrics.Accuracy(**TASK), classes),
    "collection": (collection, classes),
    "error": (torchmetrics.MeanSquaredError, numbers),
    "mean": (torchmetrics.MeanMetric, numbers),
    "binary": (lambda: torchmetrics.Accuracy("binary", validate_args=False), truths),
}


def epochs(make, batch, device, method):
    def run(wrap):
        metric, results = make().to(device), []
        call = wrap(metric if method == "forward" else metric.update)
        for _ in range(4):
            results += [call(*batch(device)) for _ in range(10)]
            results.append(metric.compute())
            metric.reset()
        return results

    return run


@pytest.mark.parametrize("method", ["forward", "update"])
@pytest.mark.parametrize("name", METRICS)
def test_a_metric_replays(graphed, device, name, method):
    assert_mostly_replays(compare_runs(epochs(*METRICS[name], device, method), graphed), 0.75)


@pytest.mark.falls_back("dynamic_shape")
def test_a_metric_that_validates_with_unique(graphed, device):
    report = compare_runs(epochs(lambda: torchmetrics.Accuracy("binary"), truths, device, "update"), graphed)
    assert "unique" in report.reasons[0].message
