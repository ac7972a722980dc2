"""Reads of a device value on the host, at which a graph can break."""

import dis
import sys
from types import CodeType

from graphreplay.frameworks.torch.ops import Step
from graphreplay.reasons import Origin, is_plumbing, origin_of_file

Site = tuple[CodeType, int]  # with the offset of an instruction

_TRUTH_TESTS = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")


def gives_a_value(step: Step, device_type: str) -> bool:
    is_on_device = all(each.device.type == device_type for each in step.tensors)
    return is_on_device and step.op.name in ("_local_scalar_dense", "equal", "allclose")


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
