"""A driver that is too old gives a reason, and so does a PyTorch that lacks what we use."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from graphreplay.driver import api


@pytest.mark.parametrize(
    ("bindings", "version", "cause"),
    [(12, 11080, "11.8, and 12.0 is needed"), (12, 12000, None), (13, 12020, "12.2, and 12.3 is"), (13, 12030, None)],
)
def test_the_oldest_driver_for_each_line_of_bindings(monkeypatch, bindings, version, cause):
    driver = SimpleNamespace(cuInit=lambda flags: (0,), cuDriverGetVersion=lambda: (0, version))
    if bindings == 12:
        driver.cuGraphGetEdges_v2 = None
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=driver))
    monkeypatch.setattr(api, "_load", api._load.__wrapped__)
    assert api.unsupported_cause() is None if cause is None else cause in api.unsupported_cause()


def test_a_pytorch_without_a_private_name():
    program = """
import torch, graphreplay as gr
del torch._C._storage_id
fast = gr.graphed(lambda x: x + 1, backend="rehearsal")
print([fast(torch.tensor(step)).item() for step in range(4)], gr.report(fast).reasons[0].message)
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert said.startswith("[1, 2, 3, 4]") and "PyTorch lacks" in said and "_storage_id" in said
