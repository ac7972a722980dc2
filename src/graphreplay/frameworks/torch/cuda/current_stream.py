"""Making a stream PyTorch's current one."""

import contextlib
from typing import Any

import torch

from graphreplay.driver import streams


def using_stream(device: int, stream: int, original: Any = None) -> contextlib.AbstractContextManager[object]:
    """`original` is the object that the handle came from."""
    if isinstance(original, torch.cuda.Stream):
        return torch.cuda.stream(original)
    if stream in streams.LEGACY_STREAMS:
        return torch.cuda.stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, device))
