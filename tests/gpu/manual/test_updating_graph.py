"""`UpdatingGraph`: a block that is captured on every step, and updates one executable graph."""

import contextlib
import os
import threading
from pathlib import Path

import pytest
import torch

import graphreplay as gr
from graphreplay.driver import devices

pytestmark = pytest.mark.gpu


def zeros():
    return torch.zeros(4, device="cuda")


def tally(graph):
    return graph.instantiations, graph.updates, graph.joined_steps, graph.uncaptured_steps


@pytest.fixture
def graph():
    return gr.UpdatingGraph()


@pytest.fixture
def stream():
    return torch.cuda.Stream()


def test_addresses_and_scalars_may_differ_on_every_step(graph, stream):
    given, results = [torch.randn(4, device="cuda") for _ in range(5)], []
    for gain, x in enumerate(given):
        with graph.capture_guard(stream):
            assert torch.cuda.is_current_stream_capturing() and torch.cuda.current_stream() == stream
            results.append((x * gain).sin())
    assert all(torch.equal(results[gain], (x * gain).sin()) for gain, x in enumerate(given))
    assert (tally(graph), graph.last_step) == ((1, 4, 0, 0), "updated")


def test_a_refused_update_instantiates_anew(graph, stream):
    x, steps = zeros(), []
    for kernels in (1, 1, 3, 3, 0, 2):
        with graph.capture_guard(stream):
            for _ in range(kernels):
                x.add_(1)
        steps.append(graph.last_step[0])
    assert (x.tolist(), "".join(steps)) == ([10] * 4, "iuiuii")


def test_cuda_refuses_another_kind_of_node(graph, stream):
    x, y = zeros(), zeros() + 5
    for write in (x.add_, x.copy_, x.add_):
        with graph.capture_guard(stream):
            write(y)
    assert (x.tolist(), tally(graph)) == ([10] * 4, (3, 0, 0, 0))


def test_training_steps_under_autocast(graph, stream):
    def step(weight, x):
        (gradient,) = torch.autograd.grad((x @ weight).float().square().mean(), weight)
        weight.data.sub_(gradient)

    plain = torch.randn(16, 16, device="cuda", requires_grad=True)
    ours, batches = plain.detach().clone().requires_grad_(), torch.randn(4, 8, 16, device="cuda")
    for x in batches:
        with torch.autocast("cuda"):
            step(plain, x)
    # One autocast block, whose cached casts of the weight would be stale or never computed.
    with torch.autocast("cuda"):
        with pytest.raises(KeyError), graph.capture_guard(stream):
            batches[0] @ ours
            raise KeyError
        for x in batches:
            with graph.capture_guard(stream):
                step(ours, x)
    torch.testing.assert_close(ours, plain, rtol=1e-2, atol=1e-2)
    assert graph.updates >= 2


def test_a_step_leaves_a_random_graph_in_flight_alone(graph, stream):
    noisy, other, x = gr.Graph(), torch.cuda.Stream(), zeros()
    with gr.capture(noisy):
        torch.cuda._sleep(100_000_000)
        noise = torch.rand(16, device="cuda")
    torch.manual_seed(4)
    want = [torch.rand(16, device="cuda") for _ in range(2)][1]
    torch.manual_seed(4)
    torch.rand(16, device="cuda")
    torch.cuda.synchronize()
    noisy.replay(other)
    with graph.capture_guard(stream):
        x.add_(1)
    torch.cuda.synchronize()
    assert torch.equal(noise, want)


def test_the_capture_is_relaxed(graph, stream):
    from . import raw

    raw.kernels()
    with graph.capture_guard(stream):
        address = raw.call("cuMemAlloc", 1024)
    raw.call("cuMemFree", address)
    assert graph.last_step == "instantiated"


def test_random_ops_follow_the_seed(graph, stream):
    torch.manual_seed(1)
    want = [torch.rand(16, device="cuda") for _ in range(5)]
    torch.manual_seed(1)
    for expected in want[:4]:
        with graph.capture_guard(stream):
            noise = torch.rand(16, device="cuda")
        assert torch.equal(noise, expected)
    assert torch.equal(torch.rand(16, device="cuda"), want[4]) and graph.updates == 3


def test_a_new_cluster_shape_takes_effect(graph):
    from . import raw

    if not devices.has_clusters(0):
        pytest.skip("this GPU has no thread block clusters")
    out, stream = raw.Array([0]), raw.Stream()
    for size in (2, 2, 4, 1, 2):
        with graph.capture_guard(stream) as handle:
            raw.launch("cluster_size", out, out, 0, handle, cluster=size)
        assert out.tolist() == [size]
    assert graph.updates == 1


def test_matrix_products_of_changing_shapes(graph, stream):
    for size in (64, 256, 256, 1024, 2048, 512, 4096, 128):
        a, b = (torch.randn(size, size, device="cuda", dtype=torch.float16) for _ in range(2))
        want = a @ b
        with graph.capture_guard(stream):
            product = (a @ b).clone()
        torch.testing.assert_close(product, want, rtol=1e-2, atol=0.25)
    assert graph.updates


@pytest.mark.parametrize("ours", [True, False])
def test_it_joins_a_capture_that_is_under_way(graph, stream, ours):
    x, outer = zeros(), gr.Graph() if ours else torch.cuda.CUDAGraph()
    with (gr.capture if ours else torch.cuda.graph)(outer, stream=stream), graph.capture_guard(stream):
        x.add_(1)
        assert gr.current_capture() is (outer if ours else None)
    assert (x.tolist(), tally(graph), graph.last_step) == ([0] * 4, (0, 0, 1, 0), "joined")
    outer.replay()
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("default", [None, 0, 1])
def test_on_the_default_stream_the_block_runs_uncaptured(graph, default):
    x = zeros()
    with graph.capture_guard(default):
        assert x.add_(1).tolist() == [1] * 4 and gr.current_capture() is None
    assert (tally(graph), graph.last_step) == ((0, 0, 0, 1), "uncaptured")


def test_beside_a_blocking_capture_the_block_runs_uncaptured(graph):
    from . import raw

    one, out, blocking, other = raw.Array([1]), raw.Array([0]), raw.Stream(blocking=True), raw.Stream()
    with gr.capture(gr.Graph(), stream=blocking), graph.capture_guard(other) as handle:
        raw.launch("scale", out, one, 5, handle)
    assert (out.tolist(), graph.last_step) == ([5], "uncaptured")


@pytest.mark.shares_generators
def test_guards_on_different_streams_nest(graph, stream, assert_healthy):
    inner, other, x, y = gr.UpdatingGraph(), torch.cuda.Stream(), zeros(), zeros()
    torch.manual_seed(2)
    want = [torch.rand(4, device="cuda") for _ in range(6)]
    torch.manual_seed(2)
    torch.cuda.synchronize()
    for step in range(3):
        with graph.capture_guard(stream):
            first = torch.rand_like(x)
            with inner.capture_guard(other):
                y.add_(y * 0 + step)
                assert gr.current_capture() is graph
            second = torch.rand_like(x.add_(1))
        assert torch.equal(first, want[2 * step]) and torch.equal(second, want[2 * step + 1])
    torch.cuda.synchronize()
    assert (x.tolist(), y.tolist(), tally(graph), tally(inner)) == ([3] * 4, [3] * 4, (1, 2, 0, 0), (1, 2, 0, 0))
    assert_healthy()


def test_a_nested_guard_never_repeats_random_numbers(graph, stream, assert_healthy):
    inner, other, drawn = gr.UpdatingGraph(), torch.cuda.Stream(), []
    try:
        for _ in range(2):
            with graph.capture_guard(stream), inner.capture_guard(other):
                drawn.append(torch.rand(4, device="cuda"))
    except gr.CaptureError as error:
        assert "draws random numbers" in str(error)
    else:
        torch.cuda.synchronize()
        assert not torch.equal(*drawn)
    assert_healthy()


def test_ending_guards_out_of_order_is_an_error(graph, stream, assert_healthy):
    x, y = zeros(), zeros()
    torch.cuda.synchronize()
    outer, inner = graph.capture_guard(stream), gr.UpdatingGraph().capture_guard(torch.cuda.Stream())
    outer.__enter__()
    x.add_(1)
    inner.__enter__()
    y.add_(1)
    with pytest.raises(gr.GraphError, match="innermost first"):
        outer.__exit__(None, None, None)
    inner.__exit__(None, None, None)
    torch.cuda.synchronize()
    assert (x.tolist(), y.tolist(), graph.last_step) == ([0] * 4, [1] * 4, "failed")
    assert_healthy()


@pytest.mark.parametrize(
    ("fault", "error"), [(lambda x: 1 / 0, ZeroDivisionError), (torch.Tensor.tolist, RuntimeError)]
)
def test_a_block_that_raises_launches_nothing(graph, stream, assert_healthy, fault, error):
    x = zeros()
    for fails in (False, True, False):
        with pytest.raises(error) if fails else contextlib.nullcontext(), graph.capture_guard(stream):
            x.add_(1)
            if fails:
                fault(x)
    assert (x.tolist(), tally(graph)) == ([2] * 4, (1, 1, 0, 0))
    assert_healthy()


def test_the_current_capture_is_this_threads(graph, stream):
    seen, x = [], zeros()
    with graph.capture_guard(stream):
        x.add_(1)
        thread = threading.Thread(target=lambda: seen.append(gr.current_capture()))
        thread.start()
        thread.join()
        seen.append(gr.current_capture())
    assert [*seen, gr.current_capture()] == [None, graph, None]


@pytest.mark.shares_generators
def test_threads_step_their_own_graphs_at_once():
    def work(x, stream):
        own = gr.UpdatingGraph()
        with torch.cuda.stream(stream):
            for _ in range(50):
                with own.capture_guard():
                    x.add_(x * 0 + 1)

    counters = [zeros() for _ in range(4)]
    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(x, torch.cuda.Stream())) for x in counters]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert [x.tolist() for x in counters] == [[50] * 4] * 4


def test_a_scheduled_synchronize_waits_until_the_outermost_capture_has_ended(graph, stream):
    inner, other = gr.UpdatingGraph(), torch.cuda.Stream()
    for scheduled in (True, False):
        with graph.capture_guard(stream):
            torch.cuda._sleep(400_000_000)
            with inner.capture_guard(other):
                if scheduled:
                    inner.schedule_synchronize()
        assert stream.query() == scheduled
    graph.schedule_synchronize()
    assert stream.query()


def test_reset_drops_it_all(graph, stream):
    with graph.capture_guard(stream):
        zeros()  # The first capture on a stream may give it a cuBLAS workspace, which stays.
    graph.reset()
    torch.cuda.empty_cache()
    x, before = zeros(), torch.cuda.memory_reserved()
    with graph.capture_guard(stream):
        x.add_(torch.ones(1 << 24, device="cuda")[:4])
        with pytest.raises(gr.GraphError, match="being captured"):
            graph.reset()
    assert torch.cuda.memory_reserved() >= before + (64 << 20)
    graph.reset()
    assert torch.cuda.memory_reserved() < before + (8 << 20)
    assert (tally(graph), graph.last_step) == ((0, 0, 0, 0), None)
    with graph.capture_guard(stream):
        x.add_(1)
    assert (x.tolist(), graph.last_step) == ([2] * 4, "instantiated")


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads the resident size from /proc")
def test_memory_stays_flat_over_ten_thousand_steps(graph, stream):
    def memory_after(steps):
        for step in range(steps):
            with graph.capture_guard(stream):
                x.add_(x * 0 + 1 if step % 100 else 1)
        torch.cuda.synchronize()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), resident

    x = zeros()
    before, after = memory_after(1000), memory_after(10_000)
    assert after[0] <= before[0] and after[1] <= before[1] and after[2] < before[2] + (16 << 20)
    assert x.tolist() == [11_000] * 4
