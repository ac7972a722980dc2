"""The tests' own helpers can fail."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, expect_fallbacks
from helpers.obstacles import refused_read


class DeviceArray:
    __cuda_array_interface__ = None

    def __init__(self, values):
        self.get = lambda: values


def test_other_libraries_arrays_must_be_equal():
    values = np.ones(2, np.float32)
    assert_same([DeviceArray(values)], [DeviceArray(values.copy())])
    for other in (values + 1e-6, values.astype(float), values[None]):
        with pytest.raises(AssertionError):
            assert_same([DeviceArray(values)], [DeviceArray(other)])


@pytest.mark.parametrize("expected", [["host_read"], [], ["io"], ["host_read", "io"]], ids=str)
def test_exactly_the_expected_fallbacks_pass(graphed, rand, expected):
    fast = graphed(lambda x: x * refused_read(x))
    fails = contextlib.nullcontext() if expected == ["host_read"] else pytest.raises(AssertionError, match="expected")
    with fails, expect_fallbacks(*expected):
        for _ in range(4):
            fast(rand())


def test_a_fallback_that_no_test_asked_for_is_an_error(graphed, rand):
    fast = graphed(lambda x: x * refused_read(x))
    with pytest.raises(UserWarning, match="reads a device value"):
        for _ in range(4):
            fast(rand())


def test_a_replay_is_no_fallback(pair):
    with pytest.raises(AssertionError):
        pair(lambda x: x + 1).falls_back("host_read")


def test_they_need_no_pytorch():
    script = """
import sys
sys.modules["torch"] = None
sys.path.insert(0, sys.argv[1])
from helpers import Twins, generators, skips, threads

Twins.of(abs, lambda: (generators.normal(3),), backend="off").call()
"""
    subprocess.run([sys.executable, "-c", script, Path(__file__).parents[1]], check=True, timeout=60)
