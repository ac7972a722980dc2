"""What only a real capture can show: streams, the host and the device apart, and non-PyTorch kernels."""

import gc
import threading

import pytest
import torch
from helpers import assert_replays, falls_back
from helpers.threads import threads
from torch import nn

import graphreplay as gr
from graphreplay.driver import device_memory, streams
from graphreplay.frameworks.torch import private

pytestmark = pytest.mark.gpu


def sample(*shape):
    return torch.randn(shape or (4, 8), device="cuda")


def replays_strictly(function, make=sample, **options):
    fast = gr.graphed(function, strict=True, **options)
    assert_replays(fast, function, make, calls=6)
    assert gr.report(fast).replays >= 4


def falls_back_and_recovers(function, kind, reference=None):
    fast = gr.graphed(function)
    with falls_back(fast, kind, blamed=False):
        for _ in range(8):
            x = sample()
            torch.testing.assert_close(fast(x), (reference or function)(x))
    report = gr.report(fast)
    assert (report.replays, report.reasons[0].file) == (0, __file__), report
    replays_strictly(lambda x: x + 1)
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.fixture(params=[True, False], ids=["driver_capture", "torch_capture"])
def either_capture(request, monkeypatch):
    monkeypatch.setattr(private, "DRIVER_CAN_CAPTURE", request.param and private.DRIVER_CAN_CAPTURE)


@pytest.mark.parametrize("warmup", [0, 2])
def test_library_calls(either_capture, warmup):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Flatten(), nn.Linear(5 * 36, 7))
    replays_strictly(model.cuda().eval().requires_grad_(False), lambda: sample(2, 3, 8, 8), warmup=warmup)


def test_the_current_stream_is_respected():
    fast, stream = gr.graphed(lambda x: x * 2), torch.cuda.Stream()
    for value in range(6):
        with torch.cuda.stream(stream if value % 2 else torch.cuda.default_stream()):
            x = torch.zeros(8, device="cuda")
            torch.cuda._sleep(10_000_000)
            assert fast(x.fill_(value)).tolist() == [2 * value] * 8
    assert gr.report(fast).replays == 4


def test_launches_on_two_streams_do_not_share_buffers_at_once():
    def slow(x):
        y = x * 2
        for _ in range(50):
            y = y + 1
        return y

    fast, pair = gr.graphed(slow), [torch.cuda.Stream(), torch.cuda.Stream()]
    inputs = [torch.full((1 << 20,), float(n), device="cuda") for n in range(24)]
    torch.cuda.synchronize()
    results = []
    for n, x in enumerate(inputs):
        with torch.cuda.stream(pair[n % 2]):
            results.append(fast(x))
    torch.cuda.synchronize()
    assert [each.unique().tolist() for each in results] == [[2 * n + 50] for n in range(24)]
    assert gr.report(fast).replays == 22


@pytest.mark.parametrize("ours", [True, False])
def test_it_joins_someone_elses_capture(ours):
    fast, x = gr.graphed(lambda x: x * 2 + 1), sample()
    for _ in range(4):
        fast(sample())
    graph = gr.Graph() if ours else torch.cuda.CUDAGraph()
    with gr.capture(graph) if ours else torch.cuda.graph(graph):
        y = fast(x)
    x.copy_(sample())
    graph.replay()
    assert torch.equal(y, x * 2 + 1)
    assert (gr.report(fast).replays, gr.report(fast).eager_calls) == (2, 3)


def test_a_forked_and_joined_stream_replays(either_capture):
    side = torch.cuda.Stream()

    def forked(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x.sin()
        z = x.cos()
        torch.cuda.current_stream().wait_stream(side)
        return y + z

    replays_strictly(forked)


def test_a_stream_that_does_not_wait_falls_back():
    side = torch.cuda.Stream()

    def stray(x):
        with torch.cuda.stream(side):
            torch.ones(4, device="cuda")
        return x + 1

    falls_back_and_recovers(stray, "other_stream")


def test_host_constants_replay():
    def constants(x):
        y = x[[0, 2]] * torch.tensor(3.0) + torch.arange(8).to(x.device)
        y[0, 0] = 4.0
        y[y > 5] = 1.0
        y[1, :2] = torch.tensor([1.0, 2.0])
        return y + torch.tensor([0.5], device="cuda").add_(1)

    replays_strictly(constants)


CPU_SCALE = torch.tensor(2.0)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x * CPU_SCALE.mul_(1), "cpu_tensor"),
        (lambda x: x * float(str(CPU_SCALE.tolist())), "cpu_tensor"),
        (lambda x: x + len(str(x.cpu().tolist())), "host_read"),
        (lambda x: torch.cuda.synchronize() or x + 1, "host_read"),
        (lambda x: x + 0 * torch.rand(8).cuda(), "host_random"),
        (lambda x: x + torch.tensor([x[0, 0]], device="cuda"), "host_read"),
    ],
)
def test_the_host_cannot_take_part(function, kind):
    falls_back_and_recovers(function, kind)


@pytest.mark.parametrize("draws", [False, True])
def test_a_capture_that_cuda_rejects_leaves_everything_usable(either_capture, draws):
    def hidden_wait(x):
        y = x + 0 * torch.rand_like(x) if draws else x + 0
        # Reads the value to fill with on the host, inside C++.
        return y.index_fill(0, y.new_zeros(1, dtype=torch.long), y.flatten()[0] * 0)

    falls_back_and_recovers(hidden_wait, "capture_failed")


def test_cpu_work_runs_plainly_without_a_warning(recwarn):
    sample()
    fast = gr.graphed(lambda x: x + 1, strict=True)
    assert [fast(torch.tensor(n)).item() for n in range(5)] == [1, 2, 3, 4, 5]
    assert [reason.kind for reason in gr.report(fast).reasons] == ["no_gpu_work"]
    assert not recwarn.list


def test_a_raw_launch_on_the_current_stream_replays_and_writes_its_argument():
    def clear_row(x):
        device_memory.clear(x.data_ptr(), 32, torch.cuda.current_stream().cuda_stream)
        return x + 1

    fast = gr.graphed(clear_row, strict=True)
    for _ in range(6):
        x = sample()
        want = x.clone()
        want[0] = 0
        assert torch.equal(fast(x), want + 1)
        assert torch.equal(x, want)
    assert gr.report(fast).replays == 4


@pytest.mark.parametrize("alone", [True, False])
def test_a_kernel_on_the_default_stream_falls_back_and_acts_once(alone):
    cupy = pytest.importorskip("cupy")
    count = torch.zeros(32, device="cuda")
    kernel = cupy.RawKernel('extern "C" __global__ void bump(float* x) { x[threadIdx.x] += 1; }', "bump")

    def escaping(x):
        with cupy.cuda.Stream.null:
            kernel((1,), (32,), (cupy.uint64(count.data_ptr()),))
        return x + 1

    with threads(1 if alone else 2):
        falls_back_and_recovers(escaping, "other_stream", reference=lambda x: x + 1)
    assert count.tolist() == [8] * 32


def test_an_address_sent_to_another_stream_falls_back():
    torch.cuda.synchronize()  # which makes a context current
    other = streams.create_stream()

    def escaping(x):
        y = x * 0
        device_memory.clear(y.data_ptr(), 32, other)
        return y + x

    falls_back_and_recovers(escaping, "other_stream")


def test_a_triton_kernel_replays():
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
    globals()["tl"] = tl

    @triton.jit
    def double(source, target):
        offsets = tl.arange(0, 32)
        tl.store(target + offsets, tl.load(source + offsets) * 2)

    def launch(x):
        y = torch.empty_like(x)
        double[(1,)](x, y)
        return y

    replays_strictly(launch)


@pytest.mark.shares_generators
def test_other_threads_can_draw_random_numbers_during_a_capture():
    drawn, capturing, done = [], threading.Lock(), threading.Lock()
    capturing.acquire(), done.acquire()

    def draw():
        with capturing:
            try:
                drawn.append(torch.rand(4, device="cuda"))
            finally:
                done.release()

    def body(x, go=capturing.release, wait=done.__enter__):
        if torch.cuda.is_current_stream_capturing():
            go(), wait()
        return x + 1

    thread = threading.Thread(target=draw, daemon=True)
    thread.start()
    replays_strictly(body)
    thread.join(10)
    assert len(drawn) == 1


def test_one_functions_graphs_share_memory_and_release_returns_it():
    fast, big = gr.graphed(lambda x, n: (x.expand(1 << 24) * int(n)).max()), 4 << 24
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for n in "1234":  # Numbers would come to share a graph.
        for value in (1.0, 2.0, 3.0, 4.0):
            assert fast(torch.full((1,), value, device="cuda"), n).item() == int(n) * value
    torch.cuda.empty_cache()
    assert gr.report(fast).captures == 4
    assert big <= torch.cuda.memory_reserved() - before < 2 * big + (40 << 20)
    held = torch.cuda.memory_reserved()
    gr.release(fast)
    assert torch.cuda.memory_reserved() <= held - big


def test_a_collection_in_the_body_frees_no_graph_during_the_capture(either_capture):
    def step(x):
        y = x.sin()
        gc.collect()
        return y + x

    fast = gr.graphed(step, strict=True)
    gc.disable()
    try:
        for _ in range(8):
            x, graph = sample(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                x + 1
            garbage = [graph]
            garbage.append(garbage)
            del graph, garbage
            torch.testing.assert_close(fast(x), x.sin() + x)
    finally:
        gc.enable()
    assert gr.report(fast).replays >= 4
