"""Comparing the gradients, and the updates of the parameters, of a padded call and an unpadded one."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from graphreplay.frameworks.torch import private_autograd
from graphreplay.frameworks.torch.tensors import is_dense
from graphreplay.frameworks.torch.training.leaves import PrivateLeaves

_DOUBLE_TOLERANCE = 1e-9


class _SampledTensor(NamedTuple):
    name: str
    value: torch.Tensor
    start: torch.Tensor | None = None  # for an update: the parameter, which has its old values once the call is undone


Sample = dict[int, _SampledTensor]  # by the tensor's position


class GradientComparison:
    """For a call that reaches the tensors in `state`, and is given the others."""

    def __init__(self, state: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> None:
        self._state, self._given = state, given
        self._leaves: list[torch.Tensor] = []

    @contextlib.contextmanager
    def isolated(self) -> Iterator[dict[int, Any]]:
        """History that is built in the block ends at new leaves, which have none of the user's hooks.

        Yields those that must replace the given tensors, by id.
        """
        aliases = {id(each): each.detach().requires_grad_() for each in self._given}
        # Its weak references to the weights would forbid the swap.
        torch.clear_autocast_cache()
        leaves = PrivateLeaves(self._state)
        with leaves:
            self._leaves = [*leaves.real, *aliases.values()]
            yield aliases

    def backward_from(self, arrays: Sequence[Any]) -> Callable[..., Sample]:
        """A backward pass inside `isolated`, from fixed random gradients. Equal ones would cancel in a softmax."""
        roots = [each for each in arrays if isinstance(each, torch.Tensor) and each.grad_fn is not None]
        generators = {device: torch.Generator(device).manual_seed(0) for device in {each.device for each in roots}}
        seeds = [
            torch.randn(each.shape, dtype=each.dtype, device=each.device, generator=generators[each.device])
            for each in roots
        ]
        return functools.partial(self._backward, list(zip(roots, seeds, strict=True)))

    def _backward(self, pairs: list[tuple[torch.Tensor, torch.Tensor]], *args: Any, **kwargs: Any) -> Sample:
        found = self._gradients(pairs)
        if found is None:
            # The caller cannot differentiate all of the results either, but may the rest.
            found = self._gradients([pair for pair in pairs if self._gradients([pair]) is not None])
        return {
            position: _SampledTensor(f"the gradient of a tensor of shape {tuple(gradient.shape)}", gradient)
            for position, gradient in enumerate(found or ())
            if gradient is not None
        }

    def _gradients(self, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Sequence[torch.Tensor | None] | None:
        if not pairs or not self._leaves:
            return ()
        roots, seeds = zip(*pairs, strict=True)
        try:
            with torch.autocast(roots[0].device.type, enabled=False):
                return private_autograd.run_backward(roots, seeds, tuple(self._leaves), False)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or torch.is_anomaly_enabled():
                raise
            return None

    def updates(self, untouched: Sequence[Any]) -> Sample:
        """At the end of a call that is about to be undone. A small learning rate hides a fault in the new values."""
        skipped = set(map(id, untouched))
        return {
            position: _SampledTensor(
                f"the update of a parameter of shape {tuple(each.shape)}", each.detach().clone(), each
            )
            for position, each in enumerate(self._state)
            if id(each) not in skipped and is_dense(each)
        }

    @staticmethod
    def are_zero(sample: Sample) -> bool:
        return bool(sample) and not any(_norm(_change(each)) for each in sample.values())

    @staticmethod
    def difference(got: Sample, want: Sample, tolerance: float) -> str | None:
        """By their norms, and to half the digits: a rounding error that flips a ReLU changes a whole row."""
        for position in got.keys() ^ want.keys():
            return f"{(want | got)[position].name}, which only one of the calls has"
        sizes = {position: _norm(_change(each)) for position, each in want.items()}
        # A gradient that is zero but for rounding, as that of a bias before a norm is, is measured by the others.
        usual = statistics.median_high([size for size in sizes.values() if size] or [0.0])
        weights = {position: _norm(each.value) for position, each in want.items() if each.start is not None}
        usual_weight = statistics.median_high(weights.values() or [0.0])
        for position, wanted in want.items():
            first, second = _change(got[position]), _change(wanted)
            if not torch.equal(first.isfinite(), second.isfinite()):
                return f"{wanted.name}: only one of the calls has NaN or infinity there"
            rounding = torch.finfo(second.dtype).eps * max(weights.get(position, 0.0), usual_weight)
            allowed = math.sqrt(max(tolerance, _DOUBLE_TOLERANCE)) * max(sizes[position], usual) + rounding
            if (distance := _norm(first - second)) > allowed:
                return f"{wanted.name}, by {distance:.3g} where its norm is {sizes[position]:.3g}"
        return None


def _change(entry: _SampledTensor) -> torch.Tensor:
    value = entry.value.detach().to_dense()
    return value if entry.start is None else value - entry.start.detach()


def _norm(tensor: torch.Tensor) -> float:
    """Of the finite elements."""
    return float(torch.linalg.vector_norm(tensor.abs().nan_to_num(0, 0), dtype=torch.float64))
