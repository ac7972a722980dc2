"""Runs the kernels of optimize="fast" on a GPU. `scripts/sanitize` gives it a dtype's name.

PyTorch's own ops stay on the CPU, because the race check crashes on some of cuBLAS's kernels.
"""

import sys
from unittest import mock

import torch

from fusion import host
from fusion.test_approximate_rules import CASES, PRODUCTS, assert_accurate
from graphreplay.frameworks.torch.cuda import fused
from graphreplay.tuning import TUNING

ONLY_ON_A_GPU = {"rms norm gradients"}


def launch_on_copies(group, storage_of):
    """Without PyTorch's cache, each copy is an allocation of its own, whose bounds the sanitizer knows."""
    buffers = {buffer for kernel in group.kernels for buffer, _ in kernel.arguments if buffer}
    copies = {buffer: storage_of(buffer).cuda() for buffer in buffers}
    fused.launch(group, 0, copies.__getitem__, may_start_early=True)
    for buffer, copy in copies.items():
        storage_of(buffer).copy_(copy)


def main(dtype):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    runs = [(name, TUNING.newest_architecture) for name in CASES]
    runs += [(name, 75) for name in PRODUCTS]
    for name, architecture in runs:
        with (
            mock.patch.object(host, "launcher", lambda groups: launch_on_copies),
            mock.patch.object(TUNING, "newest_architecture", architecture),
        ):
            assert_accurate(name, getattr(torch, dtype), "cuda" if name in ONLY_ON_A_GPU else "cpu")
    print(f"{len(runs)} cases ran in {dtype}.")


if __name__ == "__main__":
    main(sys.argv[1])
