"""Preparing the copy of many results into one block."""

import torch

from graphreplay.driver import gather
from graphreplay.frameworks.torch.outputs import Gather


def gatherer_for(device: torch.device, keep_alive: list[object], pieces: list[gather.Piece]) -> Gather | None:
    """Sizes are rounded up, which stays inside the allocator's blocks."""
    kernel = gather.kernel(device.index)
    if kernel is None or any(source % gather.GRAIN for source, _, _ in pieces):
        return None
    rows = gather.table_of([(source, at, -(-size // gather.GRAIN) * gather.GRAIN) for source, at, size in pieces])
    table = torch.tensor(rows, dtype=torch.int64, device=device)
    keep_alive.append(table)
    return gather.launcher(kernel, table.data_ptr(), len(rows))
