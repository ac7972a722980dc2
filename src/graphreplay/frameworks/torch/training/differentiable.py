"""Replays whose results take part in autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_autograd
from graphreplay.frameworks.torch.training.activations import (
    SECOND_BACKWARD,
    Activations,
    ForwardPass,
    SavedTensor,
    without_version_checks,
)
from graphreplay.frameworks.torch.training.autograd_graph import Edge, Gradients, RetainedGraph, boundary
from graphreplay.frameworks.torch.training.deferral import BackwardPass, Deferral, ResultUses, running_inputs
from graphreplay.reasons import Reason

Run = Callable[[Sequence[Any]], list[Any]]

_ALL = -1  # as a mask of stages
_THROUGH_EAGER = "No gradient can pass through a tensor that a graphed call handed to an eager function. Detach it."


def _anchor() -> torch.Tensor:
    """An input that makes a function's results need gradients."""
    with torch.inference_mode(False):
        return torch.empty(0, device="cpu", requires_grad=True)


class Differentiable:
    """Wraps an executable's `run`. The leaves are the `arguments` at those positions, and then the `state`."""

    def __init__(
        self,
        forward: Run,
        retained: RetainedGraph,
        activations: Activations,
        positions: Sequence[int],
        unshared: Sequence[int],
        views: dict[int, int],
        arguments: Sequence[int],
        state: Sequence[torch.Tensor],
        weights: Sequence[SavedTensor],
        frees: bool,
        device: torch.device,
    ) -> None:
        self._forward, self.retained, self.activations = forward, retained, activations
        self._position_of = dict(zip(retained.result_numbers, positions, strict=True))
        # Values that pass between stages without being results. Autograd needs only their shapes.
        self._blanks = {
            number: private_autograd.blank_for(*retained.edges[number], device)
            for stage in retained.stages
            for number in stage.makes
            if number not in self._position_of
        }
        self._unshared, self._views, self._arguments, self._state = unshared, views, arguments, state
        masks = {
            private_autograd.node_number(node): 1 << n
            for n, stage in enumerate(retained.stages)
            for node in stage.nodes
        }
        self._weights = [each.tensor for each in weights]
        self._saved_by = [masks.get(each.node_number, _ALL) for each in weights]
        self._frees, self._anchor = frees, _anchor()
        self.plain = self.fast = retained.backward
        self.own_arrays = activations.views
        self.weights = list({private.storage_id(each): each for each in self._weights}.values())
        self.runs_python = False
        self.forbids_writes = not {*unshared, *views.values()}.issuperset(positions)
        self.give_up: Callable[[Reason], None] | None = None
        self._deferral = Deferral(retained, device) if Deferral.suits(retained) else None

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        activations, position_of, blanks = self.activations, self._position_of, self._blanks
        was_enabled, checkpointed = torch.is_grad_enabled(), private_autograd.saved_tensor_hooks() is not None
        try:
            private_autograd.set_grad_enabled(False)
            with activations:
                activations.evict()
                outputs = self._forward(arrays)
                replay = ForwardPass(len(self.retained.stages), self._weights, checkpointed)
                activations.assign(replay)
                # A checkpoint drops this, and gets it back from the replay in its recomputation.
                copy = activations.copy() if checkpointed else None
            for position in self._unshared:
                # Autograd forbids writing to a view that a custom function returns.
                if private.is_view(outputs[position]):
                    outputs[position] = outputs[position].detach()
            private_autograd.set_grad_enabled(True)
            leaves = [*(arrays[index] for index in self._arguments), *self._state]
            values = leaves.copy() if self._deferral is None else self._through_flush_nodes(replay, leaves, copy)
            for index, stage in enumerate(self.retained.stages):
                results = tuple(
                    outputs[position_of[n]] if n in position_of else blanks[n].detach() for n in stage.makes
                )
                sources = [*map(values.__getitem__, stage.takes)] or [self._anchor]
                values += _apply_stage((self, replay, index, leaves), results, copy, *sources)
            for number, position in position_of.items():
                outputs[position] = values[number]
            if self._deferral is not None:
                replay.deferred = ResultUses({number: values[number] for number in position_of})
            for position, base in self._views.items():
                view = outputs[position]
                outputs[position] = outputs[base].as_strided(view.shape, view.stride(), view.storage_offset())
        finally:
            private_autograd.set_grad_enabled(was_enabled)
        return outputs

    def _through_flush_nodes(
        self, replay: ForwardPass, leaves: list[torch.Tensor], copy: torch.Tensor | None
    ) -> list[Any]:
        """For each leaf, the output of its flush node, which the stages take in its place."""
        assert self._deferral is not None
        tokens: list[Any] = [None] * len(leaves)
        for index, group in enumerate(self._deferral.leaf_groups, len(self.retained.stages)):
            call, sources = (self, replay, index, leaves), map(leaves.__getitem__, group)
            token = _apply_stage(call, self._deferral.blank.detach(), copy, *sources)
            for number in group:
                tokens[number] = token
        return tokens

    def backward(self, replay: ForwardPass, index: int, leaves: list[torch.Tensor], gradients: Gradients) -> Gradients:
        """For one node of the caller's graph: a stage, or after those, a flush node."""
        if self._deferral is not None:
            found = self._defer(self._deferral, replay, index, leaves, gradients)
        elif any(each is not None for each in gradients):
            stage = self.retained.stages[index]
            found = self._run_stages(replay, 1 << index, stage.ends, leaves, gradients, self.fast)
        else:
            found = (None,) * len(self.retained.stages[index].takes)
        if (replay.checkpointed or not replay.open) and not replay.has_derivatives:
            replay.copy = None
        return found or (None,)

    def _defer(
        self,
        deferral: Deferral,
        replay: ForwardPass,
        index: int,
        leaves: list[torch.Tensor],
        gradients: Gradients,
    ) -> Gradients:
        stages, current = self.retained.stages, self._current_pass(deferral, replay)
        is_flush = index >= len(stages)
        takes = deferral.leaf_groups[index - len(stages)] if is_flush else stages[index].takes
        if not is_flush:
            current.add(index, stages[index], gradients)
            if takes and deferral.is_on and current.observed.isdisjoint(takes):
                return (None,) * len(takes)
        if current.waiting:
            mask, ends = current.take()
            makes, wanted = boundary(stages, mask)
            given = [current.gradients.pop(number, None) for number in makes]
            deferral.count(mask, given)
            found = self._run_stages(replay, mask, ends, leaves, given, self.plain if current.is_plain else self.fast)
            current.accumulate(wanted, found)
        return [current.gradients.pop(n, None) if is_flush or n >= len(leaves) else None for n in takes]

    def _current_pass(self, deferral: Deferral, replay: ForwardPass) -> BackwardPass:
        deferred = replay.deferred
        assert deferred is not None
        if (current := deferred.passes.get(private_autograd.backward_id())) is None:
            if (inputs := running_inputs()) is None:
                asked = list(range(len(self.retained.stages)))
            else:
                asked = [node.call[2] for node in inputs if _is_of(node, replay)]
            current = deferral.begin(deferred, asked)
            if deferral.should_fall_back and self.give_up is not None:
                self.give_up(deferral.reason)
        return current

    def _run_stages(
        self,
        replay: ForwardPass,
        mask: int,
        ends: int,
        leaves: list[torch.Tensor],
        gradients: Gradients,
        run: Callable[..., Gradients],
    ) -> Gradients:
        retained = self.retained
        if mask & ~replay.open:
            raise RuntimeError(SECOND_BACKWARD)
        self.check_weights(replay, mask)
        if torch.is_grad_enabled():
            found = _differentiate(self, replay, *retained.ends_of(mask), gradients, retained.leaves, leaves)
        else:
            is_batched = any(private_autograd.is_batched(each) for each in gradients if each is not None)
            with self.activations:
                self.activations.restore(replay)
                found = (self.plain if is_batched else run)(mask, *gradients)
        if self._frees and not private_autograd.backward_retains_graph():
            replay.open &= ~ends
        return found

    def check_weights(self, replay: ForwardPass, running: int = _ALL) -> None:
        """As autograd does for each node that it runs."""
        for index in replay.overwritten(self._weights):
            if self._saved_by[index] & running:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace "
                    f"operation: a tensor of shape {tuple(self._weights[index].shape)} that a graphed call used"
                )


class GraphedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, results: Any, copy: torch.Tensor | None, *sources: torch.Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        if copy is not None:
            ctx.save_for_backward(copy)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        owner, replay, stage, leaves = ctx.call
        if replay.checkpointed:
            (replay.copy,) = ctx.saved_tensors
        return None, None, None, *owner.backward(replay, stage, leaves, gradients)


def _is_of(node: Any, replay: ForwardPass) -> bool:
    return node is not None and node.name() == "GraphedCallBackward" and node.call[1] is replay


def _note_hook(node: Any) -> None:
    owner, replay, stage, _ = node.call
    if replay.deferred is not None:
        replay.deferred.hooked.add(stage)
        for running in list(replay.deferred.passes.values()) if stage < len(owner.retained.stages) else ():
            running.observed.update(owner.retained.stages[stage].makes)


_apply_stage = private_autograd.quick_apply(GraphedCall)
private_autograd.before_node_hooks(GraphedCall, _note_hook)


def _differentiate(
    owner: Differentiable,
    replay: ForwardPass,
    roots: Sequence[Any],
    wanted: Sequence[Any],
    breaks: Sequence[Edge],
    gradients: Gradients,
    inner: Sequence[torch.Tensor],
    outer: Sequence[torch.Tensor],
) -> Gradients:
    """An eager backward pass that can itself be differentiated. `inner` are the leaves that stand for `outer`."""
    replay.has_derivatives = True
    seeds = [each if each is None else each.detach().requires_grad_(each.requires_grad) for each in gradients]
    with owner.activations, without_version_checks():
        owner.activations.restore(replay)
        found = owner.retained.run(roots, wanted, breaks, seeds, create_graph=True)
    tracked = [each for each in found if each is not None and each.requires_grad]
    if not tracked:
        return found
    inner = [*inner, *(each for each in seeds if each is not None and each.requires_grad)]
    outer = [*outer, *(each for each in gradients if each is not None and each.requires_grad)]
    attached = iter(private_autograd.quick_apply(GraphedDerivative)((owner, replay, tracked, inner, outer), *outer))
    return [next(attached) if each is not None and each.requires_grad else each for each in found]


class GraphedDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *outer: torch.Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in call[2])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        owner, replay, roots, inner, outer = ctx.call
        owner.check_weights(replay)
        if torch.is_grad_enabled():
            return None, *_differentiate(owner, replay, roots, inner, (), gradients, inner, outer)
        with owner.activations:
            owner.activations.restore(replay)
            return None, *owner.retained.run(roots, inner, (), gradients, create_graph=False)


class GraphedStep(torch.autograd.Function):
    """A history that cannot be followed, such as that of a loss whose backward pass the call has already run."""

    @staticmethod
    def forward(ctx: Any, results: Any, message: str, anchor: torch.Tensor) -> Any:
        ctx.message = message
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        raise RuntimeError(ctx.message)


def without_history(positions: Sequence[int], message: str = _THROUGH_EAGER) -> Callable[..., None]:
    """Makes those of a list's tensors need gradients that cannot be had."""
    anchor, apply = _anchor(), private_autograd.quick_apply(GraphedStep)

    def replace(outputs: list[Any], *_: object) -> None:
        with torch.enable_grad():
            results = apply(tuple(outputs[position].detach() for position in positions), message, anchor)
        for position, result in zip(positions, results, strict=True):
            outputs[position] = result

    return replace


def with_spent_history(forward: Run, positions: Sequence[int]) -> Run:
    replace = without_history(positions, SECOND_BACKWARD)

    def run(arrays: Sequence[Any]) -> list[Any]:
        outputs = forward(arrays)
        replace(outputs)
        return outputs

    return run
