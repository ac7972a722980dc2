"""Launches through cuda-bindings and cuda.core."""

import ctypes

import numpy as np
import pytest
from helpers import Twins
from helpers.generators import normal
from helpers.skips import needs_monitoring
from helpers.threads import threads

import graphreplay as gr

driver = pytest.importorskip("cuda.bindings.driver")
pytestmark = pytest.mark.gpu

SOURCE = 'extern "C" __global__ void add(float* total, const float* x) { total[threadIdx.x] += x[threadIdx.x]; }'


@pytest.fixture(scope="module")
def core():
    return pytest.importorskip("cuda.core")


@pytest.fixture(scope="module")
def kernel(core):
    device = core.Device()
    device.set_current()
    return core.Program(SOURCE, "c++", core.ProgramOptions(arch=f"sm_{device.arch}")).compile("cubin").get_kernel("add")


@pytest.fixture(params=["cupy", "torch"])
def library(request):
    """How to make an array, and how to get its address."""
    module = pytest.importorskip(request.param)
    if request.param == "cupy":
        return module.asarray, lambda array: array.data.ptr
    return lambda values: module.from_numpy(values).cuda(), lambda array: array.data_ptr()


@pytest.fixture(params=["bindings", "core"])
def launch(request, core, kernel):
    config, handle = core.LaunchConfig(grid=1, block=32), driver.CUfunction(int(kernel.handle))

    def with_bindings(stream, *addresses):
        driver.cuLaunchKernel(handle, 1, 1, 1, 32, 1, 1, 0, stream, (addresses, (ctypes.c_void_p,) * 2), 0)

    def with_core(stream, *addresses):
        core.launch(core.Stream.from_handle(stream), config, kernel, *addresses)

    return with_bindings if request.param == "bindings" else with_core


def twins_of(library, body):
    to_device, address = library

    def build():
        total = to_device(np.zeros(32, np.float32))
        return lambda x: (body(address(total), address(x)), total * 2)[1], total

    return Twins(build, lambda: (to_device(normal(32)),))


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "threads"])
def test_a_launch_on_our_stream_replays(library, launch, count):
    with threads(count):
        twins_of(library, lambda *addresses: launch(gr.current_stream(), *addresses)).replays()


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "threads"])
def test_a_launch_on_the_default_stream_acts_once(library, launch, count):
    with threads(count):
        twins_of(library, lambda *addresses: launch(0, *addresses)).falls_back("other_stream", blamed=False)


@needs_monitoring
@pytest.mark.parametrize("count", [1, 2], ids=["alone", "threads"])
@pytest.mark.parametrize("default", [True, False], ids=["default stream", "own stream"])
def test_one_launch_of_two_that_misses_it_acts_once(library, launch, count, default):
    other = 0 if default else int(driver.cuStreamCreate(0)[1])

    def body(*addresses):
        launch(gr.current_stream(), *addresses)
        launch(other, *addresses)

    with threads(count):
        twins_of(library, body).falls_back("other_stream", blamed=False)


@needs_monitoring
def test_a_wait_falls_back(library, launch):
    def body(*addresses):
        launch(gr.current_stream(), *addresses)
        driver.cuStreamSynchronize(gr.current_stream())  # blamed

    twins_of(library, body).falls_back("host_read", saying=["cuStreamSynchronize"])


def test_a_copy_from_the_host_falls_back(library, kernel):
    def body(total, x):
        driver.cuMemcpyHtoDAsync(total, pinned, 128, gr.current_stream())

    pinned = int(driver.cuMemAllocHost(128)[1])
    ctypes.memset(pinned, 0, 128)
    twins_of(library, body).falls_back("host_array", blamed=False)


def test_raw_buffers_with_no_array_library_and_a_changed_configuration(core, kernel):
    total, x = (int(driver.cuMemAlloc(128)[1]) for _ in range(2))
    config, values = core.LaunchConfig(grid=1, block=32), np.empty(32, np.float32)

    @gr.graphed(strict=True)
    def step():
        core.launch(core.Stream.from_handle(gr.current_stream()), config, kernel, total, x)

    driver.cuMemsetD8(total, 0, 128)
    for number in range(12):
        config.block = (32 if number < 6 else 16, 1, 1)
        driver.cuMemcpyHtoD(x, np.full(32, number, np.float32), 128)
        step()
    driver.cuMemcpyDtoH(values, total, 128)
    assert values.tolist() == [66] * 16 + [15] * 16
    assert gr.report(step).captures == 2 and gr.report(step).replays >= 8


@needs_monitoring
def test_a_kernel_that_is_loaded_on_each_call_falls_back(core, kernel, library):
    options, config = core.ProgramOptions(arch=f"sm_{core.Device().arch}"), core.LaunchConfig(grid=1, block=32)
    image = bytes(core.Program(SOURCE, "c++", options).compile("cubin").code)

    def body(*addresses):
        loaded = core.ObjectCode.from_cubin(image).get_kernel("add")
        core.launch(core.Stream.from_handle(gr.current_stream()), config, loaded, *addresses)

    twins_of(library, body).falls_back("foreign_code", saying=["defines a kernel"], blamed=False)


def test_a_launch_in_a_branch_of_pytorchs(launch):
    torch = pytest.importorskip("torch")

    def build():
        total = torch.zeros(32, device="cuda")

        def add(x):
            launch(gr.current_stream(), total.data_ptr(), x.data_ptr())
            return x + 1

        return lambda x: gr.cond(x[0] > 0, add, torch.neg, x), total

    Twins(build, lambda: (torch.from_numpy(normal(32)).cuda(),)).replays(calls=16)
