"""Reads of a device value on the host, at which a graph can be cut."""

import dis
import sys
from collections.abc import Sequence
from types import CodeType

import torch

from graphreplay.frameworks.torch.ops import Op
from graphreplay.reasons import Origin, is_plumbing, origin_of_file

Site = tuple[CodeType, int]  # with the offset of an instruction

_TRUTH_TESTS = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")


def gives_a_value(op: Op, tensors: Sequence[torch.Tensor], device_type: str) -> bool:
    return op.name in ("_local_scalar_dense", "equal", "allclose") and all(
        each.device.type == device_type for each in tensors
    )


def site_here() -> Site:
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        origin_of_file(file := frame.f_code.co_filename) is Origin.OURS or is_plumbing(file)
    ):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def tests_truth(site: Site) -> bool:
    """Then the code learns only whether the value is zero."""
    code, offset = site
    return dis.opname[code.co_code[offset]].startswith(_TRUTH_TESTS)
