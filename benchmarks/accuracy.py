"""Compares a peer's results with eager's, on inputs that the peer was not captured on."""

import itertools

import torch

from benchmarks.workloads import PROMPT_TOKENS, Decoding

TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 2e-2, torch.float32: 1e-4}
# Untrained image models answer all noise of one scale almost alike, so the probes differ in scale too.
PROBE_SCALES = (1.0, 0.5, 0.25)
# An untrained decoder can answer every token after one prompt alike, so the probes have several prompts.
PROMPTS, STEPS_PER_PROMPT = 4, 2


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


class DecodingReference:
    """Eager's logits and cache over a few steps after each prompt. A token hides small errors; the cache shows them."""

    def __init__(self, workload):
        self.workload = workload
        self.probes = [
            (workload.make_prompt(), [workload.make_input() for _ in range(STEPS_PER_PROMPT)]) for _ in range(PROMPTS)
        ]
        logits, self.written, self.positions = self._decode(workload.logits)
        self.tolerance = TOLERANCES[logits.dtype]
        # Random weights give near ties, so a token is judged by how far its logit lies below the best one.
        self.shortfalls = 1 - logits.float() / logits.float().amax(-1, keepdim=True)
        if not self.shortfalls.isfinite().all():
            raise ValueError("eager's logits are zero or not finite, so nothing can be checked against them")
        if self.shortfalls.amax(0).min() < 4 * self.tolerance:
            raise ValueError("one token suits every input, so a stale result could pass the check")

    def _decode(self, function):
        """A row of results for each step, the keys and values that the steps wrote, and each layer's position."""
        results, written, positions, layers = [], [], [], self.workload.layers
        # One slot more than the steps fill, which must stay empty.
        slots = slice(PROMPT_TOKENS, PROMPT_TOKENS + STEPS_PER_PROMPT + 1)
        for prompt, inputs in self.probes:
            self.workload.prefill(prompt)
            # reduce-overhead overwrites each result with the next.
            results += [function(x).flatten().clone() for x in inputs]
            written += [each[:, :, slots].clone() for layer in layers for each in (layer.keys, layer.values)]
            positions += [int(layer.get_seq_length()) for layer in layers]
        return torch.stack(results), written, positions

    def worst_error(self, function):
        tokens, written, positions = self._decode(function)
        # An index out of range would end the CUDA context.
        if positions != self.positions or not all(0 <= each < self.shortfalls.shape[1] for each in tokens.flatten()):
            return float("inf")
        return max(self.shortfalls.gather(1, tokens).max().item(), *map(relative_error, written, self.written))


def reference_for(workload):
    return (DecodingReference if isinstance(workload, Decoding) else Reference)(workload)
