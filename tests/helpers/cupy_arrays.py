"""Small CuPy arrays and kernels. Importing this skips the test file where there is no CuPy."""

import dataclasses

import numpy as np
import pytest

from helpers.generators import normal

cp = pytest.importorskip("cupy")

BUMP = cp.RawKernel('extern "C" __global__ void bump(float* x, float by) { x[threadIdx.x] += by; }', "bump")


@dataclasses.dataclass
class Particles:
    position: object
    velocity: object


def field(*shape, dtype=np.float32):
    return cp.asarray(normal(*shape or (4, 8), dtype=dtype))


def one():
    return (field(),)


def two():
    return field(), field()


def zeros(count=32):
    return cp.zeros(count, cp.float32)


def ramp():
    return cp.arange(32, dtype=cp.float32).reshape(4, 8)


def laplacian(a):
    return cp.roll(a, 1, 0) + cp.roll(a, -1, 0) + cp.roll(a, 1, 1) + cp.roll(a, -1, 1) - 4 * a


def bump(x, by=1):
    BUMP((1,), (32,), (x, cp.float32(by)))


@pytest.fixture(autouse=True)
def back_to_the_null_stream():
    """Runs after each test of a file that imports it. The run without PyTorch shares no conftest with the others."""
    yield
    cp.cuda.Stream.null.use()
    cp.cuda.Device().synchronize()
