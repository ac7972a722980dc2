"""Functions that cannot replay whole, but whose modules can. Exits with 1 if a result is wrong, or no part replays.

python -m benchmarks.partial [printing_step] [detector]
"""

import argparse
import functools
import io
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

import graphreplay as gr
from benchmarks import table
from benchmarks.accuracy import relative_error, variation
from benchmarks.devices import DEVICES
from benchmarks.results import installed_versions
from benchmarks.timing import FULL, SMOKE, Timer
from benchmarks.training.workloads import Trainer

# Each level of modules takes a few calls to find that it cannot replay, or to be captured and timed.
SETTLING_CALLS, CHECKED_CALLS = 24, 4
BEST_SCORES, TOLERANCE = 10, 2e-3


class Case(NamedTuple):
    plain: Callable
    graphed: Callable
    make_input: Callable
    result_of: Callable
    """What is compared, from a call's result."""
    align: Callable = lambda: None
    """Gives the plain function the graphed one's state."""


def printing_step(device, graphed):
    def step_of(trainer):
        train, log = trainer.stepper(trainer.model), io.StringIO()

        def step(ids):
            print(f"loss {train(ids).item():.4f}", file=log)
            return trainer

        return step

    def gradient_of(trainer):
        """It has passed through every layer in both directions, and its rows are those of the input."""
        return trainer.model.model.get_input_embeddings().weight.grad

    plain, twin = Trainer("train_bert", device), Trainer("train_bert", device)
    align = functools.partial(plain.model.load_state_dict, twin.model.state_dict())
    return Case(step_of(plain), graphed(step_of(twin)), plain.make_input, gradient_of, align)


def detector(device, graphed):
    import torchvision

    if not torchvision.extension._has_ops():
        print("This torchvision has no compiled ops, so the detector only sorts its boxes, and suppresses none.")
        torchvision.ops.boxes.nms = lambda boxes, scores, threshold: scores.argsort(descending=True)
    size = 320 if device == "cuda" else 64
    options = {"num_classes": 11, "min_size": size, "max_size": size}
    model = torchvision.models.detection.retinanet_resnet50_fpn(weights=None, weights_backbone=None, **options)
    model.to(device).eval().requires_grad_(False)
    model.head.classification_head.cls_logits.weight *= 50  # Untrained, it scores every box alike, and keeps none.

    def make_input(images=1):
        return list(torch.rand(images, 3, size, size, device=device))

    # With their initial statistics, the norms let activations grow until every score is 1.
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    model.backbone.train()(model.transform(make_input(8))[0].tensors)
    # Which of two boxes with nearly equal scores comes first is a matter of rounding.
    return Case(model.eval(), graphed(model), make_input, lambda result: result[0]["scores"][:BEST_SCORES])


# With the speed-up over eager that each should reach.
CASES = {"printing_step": (printing_step, 3.0), "detector": (detector, 1.5)}


def faults_of(case):
    for _ in range(SETTLING_CALLS):
        case.graphed(case.make_input())
    want, got, before = [], [], gr.report(case.graphed).partial_calls
    for _ in range(CHECKED_CALLS):
        case.align()
        x = case.make_input()
        want.append(case.result_of(case.plain(x)))
        got.append(case.result_of(case.graphed(x)))
    checks = {
        "a result is wrong": max(map(relative_error, got, want)) > TOLERANCE,
        "a stale result could pass": variation(want) < 2 * TOLERANCE,
        "no part replays": gr.report(case.graphed).partial_calls < before + CHECKED_CALLS,
    }
    return [fault for fault, is_found in checks.items() if is_found]


def latencies_of(case, device, effort):
    inputs = [case.make_input() for _ in range(8)]
    timers = [Timer(function, inputs, device.synchronize, effort) for function in (case.plain, case.graphed)]
    for _ in range(effort.rounds):
        for timer in timers:
            timer.run_round()
    return [timer.summary()["latency_us"] for timer in timers]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.partial", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; all by default")
    parser.add_argument("--device", choices=DEVICES, default="cuda", help="cpu is a smoke run of the benchmark itself")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case named {unknown[0]}")
    device, is_gpu, failed = DEVICES[options.device], options.device == "cuda", []
    warnings.simplefilter("ignore", gr.FallbackWarning)
    rows = [["workload", "eager us", "graphed us", "speed-up", "target"], ["---", "--:", "--:", "--:", "---"]]
    for name in options.cases or CASES:
        build, target = CASES[name]
        torch.manual_seed(0)
        case = build(options.device, functools.partial(gr.graphed, backend=device.graphreplay_backend))
        failed += [f"{name}: {fault}" for fault in faults_of(case)]
        eager, graphed = latencies_of(case, device, FULL if is_gpu else SMOKE)
        verdict = f"{target}x: {'met' if eager >= target * graphed else 'missed'}" if is_gpu else "not judged"
        rows.append([name, f"{eager:,.0f}", f"{graphed:,.0f}", f"{eager / graphed:.2f}x", verdict])
        print(gr.report(case.graphed), end="\n\n", flush=True)
    print(*map(table.line, rows), sep="\n")
    print(f"\n{table.environment(device.describe() | {'versions': installed_versions()})}")
    return f"FAILED: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
