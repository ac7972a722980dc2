"""Kernels and copies that no op accounts for."""

import ctypes

import pytest
import torch
from helpers import Twins, randn

import graphreplay as gr

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
driver = pytest.importorskip("cuda.bindings.driver")
pytestmark = pytest.mark.gpu


@triton.jit
def add_to(total, x):
    offsets = tl.arange(0, 8)
    tl.store(total + offsets, tl.load(total + offsets) + tl.load(x + offsets))


@pytest.fixture(scope="module")
def compiled():
    return add_to[(1,)](*torch.zeros(2, 8, device="cuda"))


@pytest.fixture(scope="module")
def raw_add():
    """A function of a stream and two addresses."""
    core = pytest.importorskip("cuda.core")
    source = 'extern "C" __global__ void add(float* total, const float* x) { total[threadIdx.x] += x[threadIdx.x]; }'
    (device := core.Device()).set_current()
    kernel = (
        core.Program(source, "c++", core.ProgramOptions(arch=f"sm_{device.arch}")).compile("cubin").get_kernel("add")
    )
    handle = driver.CUfunction(int(kernel.handle))

    def launch(stream, *addresses):
        driver.cuLaunchKernel(handle, 1, 1, 1, 8, 1, 1, 0, stream, (addresses, (ctypes.c_void_p,) * 2), 0)

    yield launch


def with_total(step):
    def build():
        total = torch.zeros(8, device="cuda")
        return lambda x: step(total, x), total

    return Twins(gr.graphed, "cuda", build)


def test_a_compiled_triton_kernel_replays(compiled):
    with_total(lambda total, x: (compiled[1, 1, 1](total, x), total * 2)[1]).replays()


@pytest.mark.parametrize("how", ["current", "argument"])
def test_a_compiled_triton_kernel_on_a_side_stream_acts_once(compiled, how):
    side, ones = torch.cuda.Stream(), torch.ones(8, device="cuda")

    def step(total, x):
        if how == "argument":
            compiled[1, 1, 1](total, ones, stream=side.cuda_stream)
        else:
            with torch.cuda.stream(side):
                compiled[1, 1, 1](total, ones)
        return x + 1

    total = torch.zeros(8, device="cuda")
    fast = gr.graphed(lambda x: step(total, x))
    torch.cuda.synchronize()
    with pytest.warns(gr.FallbackWarning, match="Triton kernel on a stream"):
        for _ in range(8):
            fast(ones)
    torch.cuda.synchronize()
    assert total.tolist() == [8] * 8


def test_a_graph_keeps_its_triton_kernel():
    kernel = triton.jit(add_to.fn)
    twins = with_total(lambda total, x: (kernel[(1,)](total, x), total * 2)[1])
    twins.replays()
    kernel.device_caches.clear()
    twins.replays()


def test_an_argument_that_triton_only_reads_keeps_its_version():
    twins = with_total(lambda total, x: (add_to[(1,)](total, x), total * 2)[1])
    _, (x,) = twins.replays(lambda: (randn("cuda", 32).as_strided((2, 8), (16, 1)),))
    assert x._version == 0


def test_a_raw_launch_in_a_body_on_an_array_that_no_guard_sees(raw_add):
    hidden = torch.ones(8, device="cuda")
    address = hidden.data_ptr()

    def step(total, x):
        def add(x):
            raw_add(gr.current_stream(), total.data_ptr(), address)
            return x + 1

        return gr.cond(x[0, 0] > -9, add, torch.neg, x)

    with_total(step).falls_back("unreachable_tensor", blamed=False)


def test_a_raw_launch_in_a_body_on_the_stream_around_it(raw_add):
    def step(total, x):
        outer = gr.current_stream()

        def add(x):
            raw_add(outer, total.data_ptr(), x.data_ptr())
            raw_add(gr.current_stream(), total.data_ptr(), x.data_ptr())
            return x + 1

        return gr.cond(x[0, 0] > 0, add, torch.neg, x)

    with_total(step).falls_back("other_stream", blamed=False)


@pytest.mark.parametrize("way", ["to the device", "to the host", "kernel"])
def test_host_memory_by_its_unified_address(raw_add, way):
    pinned = torch.ones(8).pin_memory()
    address = pinned.data_ptr()

    def step(total, x):
        ends = (total.data_ptr(), address) if way != "to the host" else (address, total.data_ptr())
        if way == "kernel":
            raw_add(gr.current_stream(), *ends)
        else:
            driver.cuMemcpyAsync(*ends, 32, gr.current_stream())
        return x + total[0]

    with_total(step).falls_back("host_array", blamed=False)


def test_a_copy_on_the_device_by_unified_address_replays():
    with_total(
        lambda total, x: (driver.cuMemcpyAsync(total.data_ptr(), x.data_ptr(), 32, gr.current_stream()), x + 1)[1]
    ).replays()


def test_a_custom_op_that_copies_from_the_host():
    pinned = torch.ones(4).pin_memory()

    @torch.library.custom_op("graphreplay_foreign::upload", mutates_args=())
    def upload(x: torch.Tensor) -> torch.Tensor:
        return x + pinned.to(x.device, non_blocking=True)

    with_total(lambda total, x: upload(x)).falls_back("host_array", blamed=False)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_another_stream_fills_the_unwritten_half_of_an_argument(library):
    to_library = pytest.importorskip("cupy").asarray if library == "cupy" else lambda tensor: tensor

    def step(slots):
        slots[0] *= 2
        torch.cuda._sleep(20_000_000)
        return slots[0] + 1

    fast, slots, side = gr.graphed(step), torch.ones(2, 32, device="cuda"), torch.cuda.Stream()
    given = to_library(slots)
    for number in range(1, 9):
        torch.cuda.synchronize()
        result = fast(given)
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000)
            slots[1] = number
        torch.cuda.synchronize()
        assert (result.tolist(), slots[:, 0].tolist()) == ([2**number + 1] * 32, [2**number, number])
    assert gr.report(fast).replays >= 4


@pytest.mark.parametrize(
    "ask",
    [
        lambda cupy: cupy.get_default_memory_pool().used_bytes(),
        lambda cupy: cupy.cuda.runtime.memGetInfo()[0],
        lambda cupy: cupy.cuda.Device().mem_info[0],
    ],
    ids=["pool", "runtime", "device"],
)
def test_cupys_memory_statistics(ask):
    cupy = pytest.importorskip("cupy")
    fast = gr.graphed(lambda x: (x + 1, ask(cupy)))
    with pytest.warns(gr.FallbackWarning, match="memory"):
        for _ in range(6):
            fast(cupy.ones(4))
    assert not gr.report(fast).replays
