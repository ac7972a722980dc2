"""This process's memory. The device's free memory would count the other checks too."""

import ctypes
import gc
import os
import sys
from pathlib import Path

import torch

MIB = 1 << 20
# Reserved memory moves in segments of 2 MiB.
_SLACK = {"allocated": 4096, "reserved": 4 * MIB, "rss": 8 * MIB, "python_blocks": 2000}
GROWTH = "allocated {allocated:+,} B, reserved {reserved:+,} B, RSS {rss:+,} B, Python blocks {python_blocks:+,}"


def measure(rig):
    """It does not empty PyTorch's cache, since users don't."""
    rig.synchronize()
    gc.collect()
    # The interpreter fills this cache slowly, with names that would look like a leak.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    # Freed memory that glibc holds on to is no leak.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return {
        "allocated": torch.cuda.memory_allocated() if rig.on_gpu else _tensor_bytes(),
        "reserved": torch.cuda.memory_reserved() if rig.on_gpu else 0,
        "rss": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        "python_blocks": sys.getallocatedblocks(),
    }


def require_flat(rig, before):
    """Returns the growth since `before`."""
    growth = {name: value - before[name] for name, value in measure(rig).items()}
    for name, slack in _SLACK.items():
        rig.require(growth[name] <= slack, f"{name} grew by {growth[name]:,}, over {slack:,}")
    return growth


def _tensor_bytes():
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())
