"""Bringing gradient accumulators onto the capturing stream.

An accumulator stays tied to the stream that made it, for as long as an earlier loss or DistributedDataParallel holds
it. Autograd would make that stream wait for the captured one, which CUDA forbids for the default stream. PyTorch has
no setter, so the field is found by looking at samples, written for the capture, and put back.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from graphreplay.frameworks.torch.cuda.current_stream import using_stream
from graphreplay.graph.launch_queue import CaptureQueue
from graphreplay.memory_words import READABLE, WORD, word_at

_NODE_BYTES = 512


def _address_of(node: Any) -> int:
    """The pointer to the C++ node is the first field of its Python object."""
    return word_at(id(node) + object.__basicsize__)


@functools.cache
def stream_offset(queue: CaptureQueue) -> int | None:
    """The id of an external stream is its handle, which no other field can equal."""
    found = set()
    for stream in (queue.stream, queue.side_stream) if READABLE else ():
        with using_stream(queue.device, stream), torch.inference_mode(False), torch.enable_grad():
            node = get_gradient_edge(torch.empty(0, device=torch.device("cuda", queue.device), requires_grad=True)).node
        offsets = range(0, _NODE_BYTES, WORD)
        found.add(next((each for each in offsets if word_at(_address_of(node) + each) == stream), None))
    return found.pop() if len(found) == 1 else None


@contextlib.contextmanager
def on_current_stream(nodes: Iterable[Any], offset: int, callers: torch.cuda.Stream) -> Iterator[None]:
    """Those that the capture itself made are left on the caller's stream, where the eager call would make them."""
    held = [node for node in nodes if node.variable.device == callers.device]
    fields = [ctypes.c_int64.from_address(_address_of(node) + offset) for node in held]
    current = torch.cuda.current_stream(callers.device).stream_id
    before = [callers.stream_id if field.value == current else field.value for field in fields]
    try:
        for field in fields:
            field.value = current
        yield
    finally:
        for field, stream in zip(fields, before, strict=True):
            field.value = stream
