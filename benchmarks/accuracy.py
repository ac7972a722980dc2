"""Compares a peer's results with eager's, on inputs that the peer was not captured on."""

import itertools

import torch

TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 2e-2, torch.float32: 1e-4}
# Untrained image models answer all noise of one scale almost alike, so the probes differ in scale too.
PROBE_SCALES = (1.0, 0.5, 0.25)


def relative_error(actual, expected):
    """The largest difference, as a share of the largest expected value. Infinite unless both are finite and alike."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return float("inf")
    error = (actual.float() - expected.float()).abs().max() / expected.float().abs().max()
    return error.item() if error.isfinite() else float("inf")


def make_probes(workload):
    inputs = [workload.make_input() for _ in PROBE_SCALES]
    return [x * scale if x.is_floating_point() else x for x, scale in zip(inputs, PROBE_SCALES, strict=True)]


def variation(results):
    """The smallest error that handing out one of these in place of another would make."""
    return min(itertools.starmap(relative_error, itertools.permutations(results, 2)))


class Reference:
    """Eager's results on a few probe inputs. Refuses a workload on which a stale result could pass."""

    def __init__(self, workload):
        self.probes = make_probes(workload)
        self.results = [workload.function(x) for x in self.probes]
        self.tolerance = TOLERANCES[self.results[0].dtype]
        if not all(result.isfinite().all() and result.any() for result in self.results):
            raise ValueError("eager's results are zero or not finite, so nothing can be checked against them")
        if variation(self.results) < 4 * self.tolerance:
            raise ValueError("eager's results barely depend on the input, so a stale result could pass the check")

    def worst_error(self, function):
        return max(relative_error(function(x), result) for x, result in zip(self.probes, self.results, strict=True))
