"""Choosing how each of a graph's results is handed out."""

from collections.abc import Container, Sequence

import torch

from graphreplay.frameworks.torch import outputs as makers
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.inputs import Inputs
from graphreplay.frameworks.torch.outputs import Maker
from graphreplay.frameworks.torch.program import Plan

# From this many results of a dtype, one launch for all costs less than a copy or a binding for each.
_BATCH = 6


def plan_outputs(
    plan: Plan, outputs: Sequence[torch.Tensor], lasting: Sequence[bool], inputs: Inputs, fresh: Container[int]
) -> dict[int, Maker]:
    """Gives the plan its makers. Returns, by storage, those that a binding could replace."""
    by_storage: dict[int, dict[int, torch.Tensor]] = {}
    for position, output in enumerate(outputs):
        by_storage.setdefault(private.storage_id(output), {})[position] = output
    copied: dict[int, dict[int, torch.Tensor]] = {}
    for storage, group in by_storage.items():
        if storage in inputs.members:
            plan.makers += [makers.input_view(position, each, inputs, storage) for position, each in group.items()]
        elif storage in fresh and any(lasting[position] for position in group):
            copied[storage] = group
        else:
            plan.makers += [makers.alias(position, each) for position, each in group.items()]
            plan.lends_results |= storage in fresh

    def add(maker: Maker, group: dict[int, torch.Tensor]) -> Maker:
        plan.makers.append(maker)
        plan.copied_results[maker] = sum(each.nbytes for each in group.values())
        return maker

    for batch in _batches(copied):
        add(makers.batch_copier(batch), batch)
        for output in batch.values():
            del copied[private.storage_id(output)]
    copies = {storage: add(makers.copier(group, plan.copy), group) for storage, group in copied.items()}
    plan.makers += [makers.conjugate(position) for position, output in enumerate(outputs) if output.is_conj()]
    plan.output_count = len(outputs)
    return copies


def _batches(groups: dict[int, dict[int, torch.Tensor]]) -> list[dict[int, torch.Tensor]]:
    by_dtype: dict[torch.dtype, dict[int, torch.Tensor]] = {}
    for group in groups.values():
        (position, output), *others = group.items()
        if not others and makers.can_be_batched(output):
            by_dtype.setdefault(output.dtype, {})[position] = output
    return [batch for batch in by_dtype.values() if len(batch) >= _BATCH]
