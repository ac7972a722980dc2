"""Raw kernels and copies between PyTorch's ops."""

import ctypes

import pytest
import torch

import graphreplay as gr

driver = pytest.importorskip("cuda.bindings.driver")
pytestmark = pytest.mark.gpu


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


def test_a_raw_launch_in_a_body_on_an_array_that_no_guard_sees(with_total, raw_add):
    hidden = torch.ones(8, device="cuda")
    address = hidden.data_ptr()

    def step(total, x):
        def add(x):
            raw_add(gr.current_stream(), total.data_ptr(), address)
            return x + 1

        return gr.cond(x[0, 0] > -9, add, torch.neg, x)

    with_total(step).falls_back("unreachable_tensor", blamed=False)


@pytest.mark.parametrize("in_one_kernel", [False, True])
def test_a_hidden_array_that_starts_where_a_guarded_one_ends(with_total, raw_add, in_one_kernel):
    blocks = {each.data_ptr(): each for each in (torch.ones(128, device="cuda") for _ in range(64))}
    address = next(each for each in blocks if each - 512 in blocks)
    guarded = blocks[address - 512]

    def step(total, x):
        raw_add(gr.current_stream(), (guarded if in_one_kernel else total).data_ptr(), address)
        return x + (guarded[0] * 0 if in_one_kernel else guarded[0])

    with_total(step).falls_back("unreachable_tensor", blamed=False)


def test_a_raw_launch_in_a_body_on_the_stream_around_it(with_total, raw_add):
    def step(total, x):
        outer = gr.current_stream()

        def add(x):
            raw_add(outer, total.data_ptr(), x.data_ptr())
            raw_add(gr.current_stream(), total.data_ptr(), x.data_ptr())
            return x + 1

        return gr.cond(x[0, 0] > 0, add, torch.neg, x)

    with_total(step).falls_back("other_stream", blamed=False)


@pytest.mark.parametrize("way", ["to the device", "to the host", "kernel"])
def test_host_memory_by_its_unified_address(with_total, raw_add, way):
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


def test_a_copy_on_the_device_by_unified_address_replays(with_total):
    with_total(
        lambda total, x: (driver.cuMemcpyAsync(total.data_ptr(), x.data_ptr(), 32, gr.current_stream()), x + 1)[1]
    ).replays()


def test_a_custom_op_that_copies_from_the_host(with_total):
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
