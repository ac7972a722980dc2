"""CuPy. These run beside PyTorch, and again in a process that cannot import it."""

import gc
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.twins import Twins, assert_same, threads

import graphreplay as gr
from graphreplay.driver import memory, nodes
from graphreplay.frameworks.adapted import rewiring

cp = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu
needs_monitoring = pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="needs Python 3.12")

BUMP = cp.RawKernel('extern "C" __global__ void bump(float* x, float by) { x[threadIdx.x] += by; }', "bump")
GAIN = 1.0


@pytest.fixture(autouse=True)
def _every_rewired_graph_stays(monkeypatch):
    monkeypatch.setattr(rewiring, "MARGIN", np.inf)


def field(generator, *shape):
    return cp.asarray(generator.standard_normal(shape or (4, 8), np.float32))


def one(generator):
    return (field(generator),)


def two(generator):
    return field(generator), field(generator)


def nothing(generator):
    return ()


def ramp():
    return cp.arange(32, dtype=cp.float32).reshape(4, 8)


def laplacian(a):
    return cp.roll(a, 1, 0) + cp.roll(a, -1, 0) + cp.roll(a, 1, 1) + cp.roll(a, -1, 1) - 4 * a


def bump(x, by=1):
    BUMP((1,), (32,), (x, cp.float32(by)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: cp.sin(x) * 2 + 1,
        lambda x: (x.sum(), x.max(axis=0), cp.sort(x.ravel()), cp.cumsum(x)),
        lambda x: {"real": cp.fft.irfft2(cp.fft.rfft2(x) * 2), "complex": cp.fft.fft(x)},
        lambda x: [cp.zeros(3), cp.empty((0, 2)), x.T * 2, (x + 1)[::-1, 1::2], cp.broadcast_to(x.sum(), (2, 2))],
        lambda x: (bump(y := x.copy()), y)[1],
        cp.fuse(kernel_name="fused")(lambda x: x * x + 1),
        lambda x: cp.where(x > 0, x, 0).astype(cp.float16),
    ],
)
@pytest.mark.parametrize("count", [1, 2], ids=["alone", "threads"])
def test_functions_replay(function, count):
    with threads(count):
        Twins.of(function, one, strict=True).replays()


@pytest.mark.parametrize("warmup", [0, 1, 2])
def test_the_capture_comes_after_the_warm_up(warmup):
    twins = Twins.of(lambda x: cp.tanh(x) + warmup, one, warmup=warmup)
    twins.replays()
    assert twins.report.eager_calls == warmup


def test_a_kernel_that_is_compiled_in_a_watched_call():
    name = f"add_{np.random.default_rng().integers(1 << 60)}"
    kernel = cp.ElementwiseKernel("T x", "T y", "y = x + 1", name)
    fast = gr.graphed(lambda x: kernel(x), warmup=1, strict=True)
    assert [fast(cp.full(2, step, cp.float32)).tolist() for step in range(5)] == [[n, n] for n in range(1, 6)]
    assert gr.report(fast).replays >= 3


def test_independent_kernels_overlap_and_carry_their_lines():
    twins = Twins.of(lambda x, y: (laplacian(x), laplacian(y) * x), two)
    twins.replays(40)
    (graph,) = twins.report.graphs
    if nodes.edge_data_fault():
        assert graph.passes == [f"not rewired: {nodes.edge_data_fault()}"]
    else:
        assert graph.passes[0].startswith("rewired"), graph
        assert sum(not node.after for node in graph._picture) > 1
    assert len(graph._picture) == graph.nodes and graph._picture[-1].kernel.startswith("cupy_multiply")
    if hasattr(sys, "monitoring"):
        lines = [node.source.line for node in graph._picture]
        assert set(lines[:-1]) == {laplacian.__code__.co_firstlineno + 1} and lines[-1] != lines[0]
    assert "cupy_multiply" in twins.report.to_html(None)


@pytest.mark.parametrize("seed", range(12))
def test_generated_programs_with_writes_in_place(seed):
    def build():
        state = [ramp(), ramp() + 1]

        def program(x, y):
            values = [x, y, *state]
            for kind, first, second in steps:
                a, b = values[first % len(values)], values[second % len(values)]
                if kind == 0:
                    cp.tanh(b, out=a)
                elif kind == 1:
                    a[1:3] = b[:2] * 0.5
                elif kind == 2:
                    values.append(a[::-1])
                else:
                    values.append([cp.sin(a) + b, a - b.mean(), cp.roll(a, 1, 1)][kind - 3])
            return values[-3:]

        return program, state

    steps = np.random.default_rng(seed).integers(0, [6, 99, 99], (24, 3)).tolist()
    Twins(build, two).replays(12)


@pytest.mark.parametrize("write", [bump, lambda x: x.__iadd__(1), lambda x: x.fill(3)])
def test_writes_to_an_argument_reach_the_caller(write):
    Twins.of(lambda x, y: (write(x), x + y)[1], two).replays()


@pytest.mark.parametrize(
    "view",
    [lambda a: a[:, ::2], lambda a: a.T, lambda a: a[::-1, ::-3], lambda a: a[1], lambda a: a[:0], lambda a: a[1, 2]],
)
def test_views_as_arguments(view):
    def step(part):
        part += 1
        return part * 2, cp.ones(1)

    twins, wholes = Twins.of(step, lambda generator: (wholes.append(field(generator)) or view(wholes[-1]),)), []
    twins.replays()
    assert_same(*wholes[-2:])


def test_arguments_that_come_to_overlap():
    def step(x, y):
        x += 1
        return y * 2

    fast = gr.graphed(step, strict=True)
    for shift in [4] * 5 + [1] * 5 + [0] * 5 + [4]:
        got, want = ramp().ravel(), ramp().ravel()
        assert_same([fast(got[:4], got[shift : shift + 4]), got], [step(want[:4], want[shift : shift + 4]), want])
    assert gr.report(fast).captures == 3


def test_an_argument_that_is_a_view_of_state():
    def build():
        state = ramp()

        def step(row):
            state[...] += 1
            return row * 2

        return step, state

    (step, state), (plain, plain_state) = build(), build()
    fast = gr.graphed(step, strict=True)
    for shared in [False] * 5 + [True] * 5 + [False]:
        rows = [each[0] if shared else cp.ones(8, cp.float32) for each in (state, plain_state)]
        assert_same([fast(rows[0]), state], [plain(rows[1]), plain_state])
    assert gr.report(fast).replays >= 7


def test_results_that_are_views_share_what_the_plain_ones_do():
    state = ramp()
    (same, part, outside, made, of_made), (x,) = Twins.of(
        lambda x: (x, x[1:, ::-1], state[2], y := x + 1, y.T), one
    ).replays()
    assert same is x
    assert cp.shares_memory(part, x) and cp.shares_memory(outside, state) and cp.shares_memory(made, of_made)


def test_a_step_with_no_arguments():
    def build():
        state = {"u": ramp()}

        def step():
            state["u"] += 0.1 * laplacian(state["u"])

        return step, state

    Twins(build, nothing).replays()


@pytest.mark.parametrize("swap", [True, False], ids=["swapped", "rebound"])
def test_buffers_that_change_places_on_each_step(swap):
    def build():
        grid = SimpleNamespace(old=ramp(), new=ramp())

        def step():
            if swap:
                cp.add(grid.old, 0.1 * laplacian(grid.old), out=grid.new)
                grid.old, grid.new = grid.new, grid.old
            else:
                grid.old, grid.new = grid.old + 0.1 * laplacian(grid.new), grid.old

        return step, vars(grid)

    Twins(build, nothing).replays(14)


def test_buffers_that_the_caller_swaps():
    def step(old, new):
        new[...] = old + 0.1 * laplacian(old)

    fast, got, want = gr.graphed(step, strict=True), [ramp(), ramp()], [ramp(), ramp()]
    for _ in range(9):
        fast(*got), step(*want)
        got.reverse(), want.reverse()
    assert_same(got, want)
    assert (gr.report(fast).captures, gr.report(fast).replays) == (1, 7)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update(gain=3.0),
        lambda state: state.update(bias=ramp() * 2),
        lambda state: state["bias"].fill(5),
        lambda state: setattr(state["bias"], "shape", (1, 4, 8)),
        lambda state: state["ops"].append(cp.cos),
        lambda state: state["host"].fill(2),
    ],
)
def test_changes_to_state_are_followed(change):
    def build():
        state = {"gain": 2.0, "bias": ramp(), "ops": [cp.sin], "host": np.ones(1, np.float32)}

        def step(x):
            for op in state["ops"]:
                x = op(x)
            return x * state["gain"] * state["host"][0] + state["bias"]

        return step, state

    twins = Twins(build, one)
    twins.replays()
    twins.change(change)
    twins.replays()


def test_state_that_a_callback_of_cupys_reads(monkeypatch):
    twins = Twins.of(lambda x: cp.apply_along_axis(lambda row: row * GAIN, 1, x), one)
    twins.replays()
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    twins.replays()


def test_a_transform_outlives_the_plan_cache():
    twins = Twins.of(lambda x: cp.fft.fft(x), lambda generator: (field(generator, 3, 10007),))
    twins.replays()
    cp.fft.config.clear_plan_cache()
    cp.get_default_memory_pool().free_all_blocks()
    litter = [cp.full(1 << size, 7, cp.float32) for size in range(10, 21)]
    twins.replays()
    assert all((each == 7).all() for each in litter)


HOST = np.ones((4, 8), np.float32)


def multiplies(x):
    return x @ x.T  # blamed


def solves(x):
    return cp.linalg.solve(x[:, :4], x)  # blamed


def reads(x):
    return x * float(x[0, 0])  # blamed


def masks(x):
    return x[x > 0]  # blamed


def uploads(x):
    return x + cp.asarray(HOST)  # blamed


def waits(x):
    cp.cuda.Device().synchronize()  # blamed
    return x + 1


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (multiplies, "foreign_code", ["matmul", "cuBLAS"]),
        (solves, "foreign_code", ["solve", "cuSOLVER"]),
        (reads, "host_read", ["float"]),
        (masks, "host_read", ["getitem"]),
        (uploads, "host_array", ["asarray"]),
        (waits, "host_read", ["synchronize"]),
    ],
)
def test_what_cupy_cannot_capture_is_named_and_acts_once(function, kind, words):
    def build():
        count = cp.zeros(1)
        return lambda x: (count.__iadd__(1), function(x))[1], count

    Twins(build, one).falls_back(kind, *words)
    Twins.of(cp.exp, one).replays()


@pytest.mark.parametrize("name", ["rand", "standard_gamma", "permutation"])
@pytest.mark.parametrize("warmup", [0, 2])
def test_random_numbers_follow_the_seed(name, warmup):
    def draws(x):
        return x[0] + getattr(cp.random, name)(*{"standard_gamma": (2.0, 8)}.get(name, (8,)))

    fast, runs = gr.graphed(draws, warmup=warmup), []
    with pytest.warns(gr.FallbackWarning, match=f"cupy.random.{name}"):
        for function in (draws, fast):
            cp.random.seed(0)
            runs.append([function(ramp()) for _ in range(6)])
    assert_same(*runs)


def test_a_generator_object_falls_back():
    def build():
        generator = cp.random.default_rng(0)
        return lambda x: x + generator.random(8), ()

    Twins(build, one).falls_back("host_random", "Generator", blamed=False)


@needs_monitoring
def test_an_error_that_the_function_catches():
    def careful(x):
        try:
            return x @ x.T
        except NotImplementedError:
            return x

    Twins.of(careful, one).falls_back("capture_failed", "catches", blamed=False)


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "threads"])
@pytest.mark.parametrize("kind", ["held", "made", "null"])
@pytest.mark.parametrize("monitored", [True, False])
def test_work_on_another_stream_acts_once(kind, count, monitored, monkeypatch):
    def build():
        total, held = cp.zeros(32, cp.float32), cp.cuda.Stream()

        def on_held(x):
            with held:
                bump(total)
            return x + 1

        def on_another(x):
            with cp.cuda.Stream() if kind == "made" else cp.cuda.Stream.null:
                bump(total)
            return x + 1

        return on_held if kind == "held" else on_another, total

    if not monitored:
        monkeypatch.delattr(sys, "monitoring", raising=False)
    with threads(count):
        Twins(build, one).falls_back("other_stream", blamed=False)
    assert cp.cuda.get_current_stream().ptr == 0


def test_an_array_that_no_guard_can_see():
    hidden = cp.poly1d(ramp()[1])
    Twins.of(lambda x: x + hidden._coeffs, one).falls_back("unreachable_tensor", blamed=False)


def test_a_counter_falls_back():
    def build():
        state = {"calls": 0}

        def step(x):
            state["calls"] += 1
            return x * state["calls"]

        return step, state

    Twins(build, one).falls_back("changing_state", blamed=False)


def test_an_exception_reaches_the_caller_and_leaves_cupy_usable():
    def step(x, rows):
        return (x + 1).reshape(rows, -1)

    fast, allocator = gr.graphed(step, warmup=0), cp.cuda.get_allocator()
    for _ in range(4):
        with pytest.raises(ValueError, match="reshape"):
            fast(ramp(), 5)
    assert cp.cuda.get_allocator() == allocator and cp.cuda.get_current_stream().ptr == 0
    assert_same(fast(ramp(), 2), step(ramp(), 2))
    assert gr.report(fast).replays == 1


def test_the_current_stream_is_respected():
    fast, streams = (
        gr.graphed(lambda x: laplacian(x), strict=True),
        [cp.cuda.Stream(non_blocking=True) for _ in range(2)],
    )
    spin = cp.RawKernel(
        'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 1e7;); }', "spin"
    )
    results = []
    for step in range(10):
        with streams[step % 2]:
            x = cp.zeros((4, 8), cp.float32)
            spin((1,), (1,), ())
            x[0, 0] = step
            results.append(fast(x) + 0)
    cp.cuda.Device().synchronize()
    assert [float(each[0, 0]) for each in results] == [-4 * step for step in range(10)]
    assert gr.report(fast).replays == 8


def test_threads_share_a_function():
    fast, wrong = gr.graphed(lambda x: laplacian(x)), []
    for _ in range(3):
        fast(ramp())

    def work(number):
        with cp.cuda.Stream(non_blocking=True):
            for step in range(50):
                x = ramp() ** 2 * number + step
                wrong.extend([number] * (not (fast(x) == laplacian(x)).all()))

    workers = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    [each.start() for each in workers], [each.join() for each in workers]
    assert not wrong and gr.report(fast).replays == 201


@pytest.mark.parametrize("function", [lambda x: x[::-1] + 1, lambda x: (bump(y := x[::-1].copy()), y)[1]])
def test_a_borrowed_result_can_come_back_as_the_argument(function):
    fast, got, want = gr.graphed(function, outputs="borrowed", strict=True), ramp(), ramp()
    for _ in range(8):
        got, want = fast(got), function(want)
        assert_same(got, want)
    assert gr.report(fast).replays == 6


def test_memory_is_private_shared_and_given_back():
    fast = gr.graphed(lambda x: (x * 2 + 1).sum(), strict=True)
    for size in (4 << 20, 2 << 20, 1 << 20):
        for step in range(4):
            assert float(fast(cp.full(size, step, cp.float32))) == size * (2 * step + 1)
    assert 48 << 20 <= gr.report(fast).bytes_held <= 52 << 20
    (arena,) = [
        each
        for each in gc.get_objects()
        if type(each).__name__ == "Arena" and sum(each.holdings().values()) >= 48 << 20
    ]
    start = next(iter(arena._free))[0]
    del arena
    gr.release(fast)
    assert memory.allocation_around(start) is None


def test_check_precapture_dynamic_and_buckets():
    total = cp.zeros(8, cp.float32)

    def step(x, dt):
        total[...] += dt * x.sum(axis=0)
        return x * dt

    fast = gr.graphed(step, dynamic=("dt",), buckets=gr.Buckets({"n": (4, 8)}, {"x": "n _"}, "n _"), strict=True)
    assert gr.precapture(fast, [(ramp(), 0.5)]).captures == 2
    assert not total.any()
    expected = cp.zeros_like(total)
    for rows, dt in zip([3, 4, 7, 8, 1, 6], [0.5, 0.25, 2.0, 1.0, 4.0, 8.0], strict=True):
        x = cp.arange(8 * rows, dtype=cp.float32).reshape(rows, 8)
        assert_same(fast(x, dt), x * dt)
        expected += dt * x.sum(axis=0)
    assert_same(total, expected)
    assert (gr.report(fast).captures, gr.report(fast).replays) == (2, 6)
    assert gr.check(lambda x: step(x, 2), [(ramp(),), (ramp() + 1,)]).replays


def test_check_can_fail():
    unguarded = np.zeros(1 << 16, np.float32)
    fast = gr.graphed(lambda x: x + unguarded[0], key=lambda x: 0)
    assert gr.check(fast, [(ramp(),)]).replays
    unguarded[0] = 1
    with pytest.raises(AssertionError, match="32 of 32 elements differ"):
        gr.check(fast, [(ramp(),)])


def test_inside_another_graphed_function_or_capture():
    inner = gr.graphed(lambda x: x + 1)
    Twins.of(inner, one).replays()
    Twins.of(lambda x: inner(x) * 2, one).replays()
    x, graph = ramp(), gr.Graph()
    with gr.capture(graph):
        y = inner(x)
    x += 1
    graph.replay()
    assert_same(y, ramp() + 2)


def test_an_eager_function_falls_back():
    def build():
        seen = []
        note = gr.eager(lambda y: seen.append(float(y.sum())))
        return lambda x: (note(y := x + 1), y)[1], seen

    Twins(build, one).falls_back("eager_call", blamed=False)


def test_a_manual_graph_keeps_its_temporaries():
    x, graph = ramp(), gr.Graph()
    laplacian(x)
    with gr.capture(graph):
        y = laplacian(x * 2)
    cp.get_default_memory_pool().free_all_blocks()
    litter = [cp.full((4, 8), 7, cp.float32) for _ in range(30)]
    for stream in (cp.cuda.Stream.null, cp.cuda.Stream(non_blocking=True)):
        with stream:
            x[...] = x**2 % 11
            graph.replay()
            assert_same(y, laplacian(x * 2))
    assert all((each == 7).all() for each in litter)
    graph.close()
    assert_same(y, laplacian(x * 2))


def test_a_failed_manual_capture_gives_cupy_its_stream_and_allocator_back():
    x, allocator = ramp(), cp.cuda.get_allocator()
    with pytest.raises(RuntimeError, match="capturing"), gr.capture(gr.Graph()):
        float((x + 1)[0, 0])
    assert cp.cuda.get_allocator() == allocator and cp.cuda.get_current_stream().ptr == 0


def test_static_and_updating_graphs():
    static = gr.StaticGraph(lambda: [ramp()], lambda inputs: laplacian(inputs[0]))
    updating, stream = gr.UpdatingGraph(), cp.cuda.Stream()
    for step in range(4):
        x = ramp() ** 2 + step
        assert_same(static(x), laplacian(x))
        with stream:
            with updating.capture_guard(stream):
                y = laplacian(x) * step
            assert_same(y, laplacian(x) * step)
    assert (updating.instantiations, updating.updates) == (1, 3)
