"""Whose code and objects are guarded in full, and whose are known to keep only bookkeeping."""

from types import FrameType

from graphreplay.reasons import Origin, origin_of_file


def trust_in_frame(frame: FrameType) -> Origin:
    return origin_of_file(frame.f_code.co_filename)


def is_on_users_behalf(frame: FrameType | None) -> bool:
    """Whether this is the user's code, or the standard library's as called by the user's."""
    while frame is not None and trust_in_frame(frame) is Origin.STANDARD:
        frame = frame.f_back
    return frame is not None and trust_in_frame(frame) is Origin.USER
