"""Whose code and objects are guarded in full, and whose are known to keep only bookkeeping."""

from types import FrameType

from graphreplay.reasons import Origin, origin_of_file


def trust_in_frame(frame: FrameType) -> Origin:
    return origin_of_file(frame.f_code.co_filename)
