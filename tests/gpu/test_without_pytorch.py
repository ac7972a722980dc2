"""The tests of other libraries again, in a process that cannot import PyTorch."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers.skips import numba_cuda

pytestmark = pytest.mark.gpu

LIBRARIES = Path(__file__).with_name("libraries")
NO_TORCH = "import sys; sys.modules['torch'] = None\n"
PER_THREAD = """
import threading, cupy as cp, graphreplay as gr
fast, wrong = gr.graphed(lambda x: x * 2 + 1, strict=True), []
def work(number):
    for step in range(30):
        wrong.extend([number] * (float(fast(cp.full(32, number + step, cp.float32))[0]) != 2 * (number + step) + 1))
work(0)
workers = [threading.Thread(target=work, args=(100 * n,)) for n in range(3)]
[each.start() for each in workers], [each.join() for each in workers]
assert not wrong and gr.report(fast).replays >= 110, (wrong, gr.report(fast))
assert cp.cuda.get_current_stream().ptr == 2
print("done")
"""


@pytest.mark.parametrize("name", ["cupy", "numba", "raw_launches"])
def test_without_pytorch(name, monkeypatch):
    numba_cuda() if name == "numba" else pytest.importorskip("cupy")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    script = NO_TORCH + "import pytest; sys.exit(pytest.main(sys.argv[1:]))"
    files = sorted(LIBRARIES.glob(f"test_{name}*.py"))
    assert files
    arguments = ["-q", f"--confcutdir={LIBRARIES}", "--tb=short", "-pno:cacheprovider", *files]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


def test_the_per_thread_default_stream(run_python, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
    run_python("-c", NO_TORCH + PER_THREAD)
