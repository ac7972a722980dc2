"""Merely importing or mentioning CuPy changes nothing for PyTorch code."""

import importlib
import sys

import pytest
import torch
from helpers import Twins
from helpers.cupy_arrays import back_to_the_null_stream, cp  # noqa: F401

import graphreplay as gr
from graphreplay.graph import adapters

from .shared import one

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("how", ["graphed", "manual"])
def test_pytorch_beside_a_cupy_that_cannot_start(how, monkeypatch):
    """What cupy-cuda13x does on a CUDA 12 driver: it imports, and each runtime call raises."""

    def broken(*arguments):
        raise cp.cuda.runtime.CUDARuntimeError(35)

    x = torch.ones(4, device="cuda")
    with monkeypatch.context() as patch:
        patch.setattr(adapters, "active", list(adapters.present()))
        for name in ("get_current_stream", "get_device_id"):
            patch.setattr(cp.cuda, name, broken)
        if how == "graphed":
            Twins.of(lambda x: x.sin() + 1, one).replays()
        else:
            with gr.capture(graph := gr.Graph()):
                y = x + 1
            graph.replay()
            assert y.tolist() == [2] * 4


def test_a_manual_graph_of_pytorch_leaves_cupys_stream():
    x, stream = torch.ones(4, device="cuda"), cp.cuda.Stream().use()
    with gr.capture(gr.Graph()):
        x + 1
    assert cp.cuda.get_current_stream().ptr == stream.ptr


def test_a_folder_of_the_users_named_cuda(tmp_path, monkeypatch):
    """`cuda` is a namespace package, so a project's cuda/ops.py is `cuda.ops`."""
    import cuda

    (tmp_path / "ops.py").write_text("GAIN = 1.0\n\n\ndef scaled(x):\n    return x * GAIN\n")
    monkeypatch.setattr(cuda, "__path__", [*cuda.__path__, str(tmp_path)])
    ops = importlib.import_module("cuda.ops")
    try:
        twins = Twins.of(lambda x: ops.scaled(x), one)
        twins.replays()
        ops.GAIN = 2.0
        twins.replays()
    finally:
        del sys.modules["cuda.ops"]


def either(x):
    return torch.as_tensor(x, device="cuda") if isinstance(x, cp.ndarray) else x


@pytest.mark.parametrize("flow", ["cond", "if"])
def test_control_flow_in_code_that_only_mentions_cupy(flow):
    def with_cond(x):
        x = either(x)
        return gr.cond(x.abs().sum() > 0, lambda: x + 1, lambda: x - 1)

    def with_if(x):
        x = either(x)
        return x + 1 if x.abs().sum() > 0 else x - 1

    Twins.of(with_cond if flow == "cond" else with_if, one).replays(calls=12)
