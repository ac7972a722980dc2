"""The memory that one op reads and writes."""

from typing import Any

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.extents import span_of, storage_span
from graphreplay.frameworks.torch.ops import tensors_in
from graphreplay.frameworks.torch.tracing import Step
from graphreplay.passes.trace import GENERATOR, Unit


def unit_of(step: Step, result: Any, nodes: range, device_type: str) -> Unit:
    op = step.op
    given = [each for each in step.tensors if each.device.type == device_type]
    older = set(map(private.storage_id, given))
    made = [each for each in tensors_in([result]) if private.storage_id(each) not in older]
    # Ops such as zeros_like take only a shape from their argument.
    reads = [] if op.name.endswith("_like") or op.name.startswith("new_") else [span_of(each) for each in given]
    writes = [span_of(each) for each in step.written]
    writes += [storage_span(each.untyped_storage()) for each in made if each.device.type == device_type]
    if op.draws(step.args, step.kwargs):
        writes.append(GENERATOR)
    reads, writes = ([span for span in spans if span[0] < span[1]] for spans in (reads, writes))
    return Unit(op.name, nodes, reads, writes, op.is_understood, op.may_use_scratch)
