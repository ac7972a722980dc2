"""Collectives and DistributedDataParallel: two gloo ranks on loopback, or one NCCL rank on the GPU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

RANKS = Path(__file__).with_name("ranks.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_every_rank_matches_its_plain_run_and_exits(device):
    count = 2 if device == "cpu" else 1
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    done = subprocess.run(
        [*launcher, *address, RANKS, device], env=os.environ | loopback, capture_output=True, text=True, timeout=170
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" holds") == count * RANKS.read_text().count("\n@scenario(")
    assert done.stdout.count("torn down") == count
