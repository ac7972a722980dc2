"""Choosing how each of a graph's results is handed out."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import torch

from graphreplay.frameworks.torch import outputs as makers
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.inputs import Copy, Inputs
from graphreplay.frameworks.torch.outputs import Maker
from graphreplay.frameworks.torch.program import Plan

# From this many results of a dtype, one launch for all costs less than a copy or a binding for each.
_BATCH = 6

_Group = dict[int, torch.Tensor]  # results by their positions


@dataclass
class Handout:
    """Takes the place of a plan for tensors that leave a graph before its end."""

    copy: Copy
    makers: list[Maker] = field(default_factory=list)
    copied_results: dict[Maker, int] = field(default_factory=dict)
    lends_results: bool = False
    output_count: int = 0

    def gatherer(self, pieces: object) -> None:
        """Its table could not be uploaded during a capture."""


def plan_outputs(
    plan: Plan | Handout,
    outputs: Sequence[torch.Tensor],
    lasting: Sequence[bool],
    gradients: set[int],
    inputs: Inputs,
    fresh: Container[int],
) -> dict[int, Maker]:
    """Gives the plan its makers. Returns, by storage, those that a binding could replace."""
    by_storage: dict[int, _Group] = {}
    for position, output in enumerate(outputs):
        by_storage.setdefault(private.storage_id(output), {})[position] = output
    copied: dict[int, _Group] = {}
    for storage, group in by_storage.items():
        if storage in inputs.members:
            plan.makers += [makers.input_view(position, each, inputs, storage) for position, each in group.items()]
        elif storage in fresh and any(lasting[position] for position in group):
            copied[storage] = group
        else:
            plan.makers += [makers.alias(position, each) for position, each in group.items()]
            plan.lends_results |= storage in fresh

    def add(maker: Maker, group: _Group) -> Maker:
        plan.makers.append(maker)
        plan.copied_results[maker] = sum(each.nbytes for each in group.values())
        return maker

    for is_gradients, batch in _batches(copied, gradients):
        maker = makers.block_copier(batch, plan.gatherer) if is_gradients else None
        add(maker or makers.batch_copier(batch), batch)
        for output in batch.values():
            del copied[private.storage_id(output)]
    copies = {storage: add(makers.copier(group, plan.copy), group) for storage, group in copied.items()}
    plan.makers += [makers.conjugate(position) for position, output in enumerate(outputs) if output.is_conj()]
    plan.output_count = len(outputs)
    return copies


def _batches(groups: dict[int, _Group], gradients: set[int]) -> list[tuple[bool, _Group]]:
    kinds: dict[tuple[bool, torch.dtype], _Group] = {}
    for group in groups.values():
        (position, output), *others = group.items()
        if not others and makers.can_be_batched(output):
            kinds.setdefault((position in gradients, output.dtype), {})[position] = output
    return [(kind[0], batch) for kind, batch in kinds.items() if len(batch) >= (2 if kind[0] else _BATCH)]
