"""With no PyTorch, no driver or no GPU, the import works and graphed functions run plainly."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import graphreplay as gr

CAUSE = re.compile("driver|GPU|device|cuda-bindings|PyTorch", re.IGNORECASE)
PRELUDE = """
import sys, warnings
import graphreplay as gr
warnings.simplefilter("error", gr.FallbackWarning)

def reasons(wrapper):
    return [(reason.kind, reason.message) for reason in gr.report(wrapper).reasons]

def why_capture_is_unsupported():
    assert gr.is_supported() is False
    causes = []
    for make in (gr.Graph, gr.UpdatingGraph, lambda: gr.StaticGraph(list, list)):
        try:
            make()
        except gr.UnsupportedError as error:
            causes.append(str(error))
    assert len(causes) == 3 and gr.current_capture() is None
    return causes[0]
"""


def run(script, missing=()):
    """Run in a new interpreter that sees no GPU and cannot import the `missing` packages. It must exit cleanly."""
    source = f"import sys; sys.modules.update(dict.fromkeys({missing!r}))\n{PRELUDE}\n{textwrap.dedent(script)}"
    path = os.pathsep.join(filter(None, [str(Path(gr.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def test_importing_and_calling_load_no_framework():
    run("""
        assert gr.graphed(lambda n: n + 1)(1) == 2
        assert not {"torch", "cupy", "numba"} & set(sys.modules)
    """)


@pytest.mark.parametrize("missing", [("torch",), ("torch", "cuda")], ids=["PyTorch", "PyTorch and cuda-bindings"])
def test_without_packages(missing):
    script = """
        calls = []
        fast = gr.graphed(lambda n: calls.append(n) or n + 1)
        assert [fast(1) for _ in range(5)] == [2] * 5 and len(calls) == 5
        assert gr.report(fast).eager_calls == 5
        [(kind, message)] = reasons(fast)
        assert kind == "unsupported" and "PyTorch" in message, message
        gr.release(fast)
        try:
            gr.graphed(abs, backend="rehearsal", strict=True)(1)
        except gr.CaptureError as error:
            assert "PyTorch is not installed" in str(error), error
        else:
            raise AssertionError("strict did not raise")
        print(why_capture_is_unsupported())
    """
    cause = run(script, missing)
    assert CAUSE.search(cause), cause


def test_without_a_gpu():
    cause = run("""
        import torch

        model = torch.nn.Linear(4, 4).requires_grad_(False)
        automatic, cuda, rehearsed = (gr.graphed(model, backend=name) for name in ("auto", "cuda", "rehearsal"))
        for fast, expected in [(automatic, 0), (cuda, 1), (rehearsed, 0)]:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for x in torch.randn(5, 3, 4):
                    torch.testing.assert_close(fast(x), model(x))
            assert sum(each.category is gr.FallbackWarning for each in caught) == expected, gr.report(fast)
        for fast in (automatic, cuda):
            [(kind, message)] = reasons(fast)
            assert kind == "unsupported" and ("CUDA" in message or "GPU" in message), message
        assert gr.report(rehearsed).replays == 3
        assert not torch.cuda.is_initialized()
        print(why_capture_is_unsupported())
    """)
    assert CAUSE.search(cause), cause


def test_a_mock_of_cupy():
    run("""
        import torch, unittest.mock
        sys.modules["cupy"] = unittest.mock.MagicMock()
        assert gr.graphed(lambda x: x + 1)(torch.ones(1)).item() == 2
    """)
