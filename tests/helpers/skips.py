"""Skipping what this machine cannot run."""

import sys

import numpy as np
import pytest

needs_monitoring = pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="needs Python 3.12")


def numba_cuda():
    if pytest.importorskip("numba_cuda").__version__.startswith("0.30") and not hasattr(np, "row_stack"):
        pytest.skip(f"numba-cuda 0.30 cannot compile beside NumPy {np.__version__}", allow_module_level=True)
    return pytest.importorskip("numba.cuda")
