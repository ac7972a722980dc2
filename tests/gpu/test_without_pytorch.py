"""The tests of other libraries again, in a process that cannot import PyTorch."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

SCRIPT = "import sys; sys.modules['torch'] = None; import pytest; sys.exit(pytest.main(sys.argv[1:]))"


@pytest.mark.parametrize("library", ["cupy", "numba", "raw_launches"])
def test_without_pytorch(library, monkeypatch):
    pytest.importorskip({"raw_launches": "cuda.core"}.get(library, library))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    arguments = [
        "-q",
        "--noconftest",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name(f"test_{library}.py"),
    ]
    done = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr
    if " passed" not in done.stdout:
        pytest.skip(done.stdout.strip().splitlines()[-2])
