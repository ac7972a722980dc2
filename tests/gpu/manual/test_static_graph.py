"""`StaticGraph`: a graph that owns its inputs and results."""

import gc
import weakref

import pytest
import torch
from helpers import kinds

import graphreplay as gr
from graphreplay import compat

pytestmark = pytest.mark.gpu

SLOW_CYCLES = 100_000_000


def sample(*shape):
    return torch.randn(shape or (4, 4), device="cuda")


def two_inputs():
    return [sample(), sample()]


@pytest.fixture
def product():
    return gr.StaticGraph(two_inputs, lambda inputs: inputs[0] @ inputs[1])


def test_it_warms_up_twice_and_then_captures():
    seen = []

    def run(inputs):
        seen.append(torch.cuda.is_current_stream_capturing())
        return [inputs[0] + inputs[1], inputs[0] * 2]

    graph = gr.StaticGraph(two_inputs, run)
    for _ in range(3):
        a, b = two_inputs()
        outputs = graph.run([a, b])
        assert torch.cuda.current_stream().query()
        assert all(map(torch.equal, outputs, [a + b, a * 2]))
    assert seen == [False, False, True]
    assert [id(each) for each in graph(a, b)] == [id(each) for each in graph.outputs]


def test_inputs_live_in_a_private_pool(product):
    address = product.inputs[0].data_ptr()
    (segment,) = [each for each in torch.cuda.memory_snapshot() if 0 <= address - each["address"] < each["total_size"]]
    assert segment["segment_pool_id"] != (0, 0)


def test_a_run_that_needs_more_memory_than_its_warm_up_raises(assert_healthy):
    sizes = iter([1000, 1000, 2000])
    with pytest.raises(compat.CudaGraphCreationError, match="8,004 bytes of memory, but its warm-up needed only 4,004"):
        gr.StaticGraph(lambda: [sample(1)], lambda inputs: (inputs[0] + 1).expand(next(sizes)).clone())
    assert_healthy()


@pytest.mark.parametrize("failing_call", range(3))
def test_an_error_in_run_reaches_the_caller(assert_healthy, failing_call):
    calls = iter(range(3))

    def run(inputs):
        if next(calls) == failing_call:
            raise KeyError("mine")
        return inputs[0] + 1

    with pytest.raises(KeyError, match="mine"):
        gr.StaticGraph(two_inputs, run)
    assert_healthy()


def test_each_way_to_run(product):
    a, b = two_inputs()
    torch.testing.assert_close(product(a, b), a @ b)
    product.inputs[0].copy_(b)
    torch.testing.assert_close(product(), b @ b)
    product.copy_inputs([b, a], torch.cuda.Stream())
    torch.testing.assert_close(product.run()[0], b @ a)
    torch.testing.assert_close(product(*reversed(product.inputs)), a @ b)
    stream = torch.cuda.Stream()
    torch.cuda._sleep(SLOW_CYCLES)
    (result,) = product.run_async([a * 2, a], stream)
    stream.synchronize()
    torch.testing.assert_close(result, 2 * a @ a)


def test_run_async_does_not_wait():
    graph = gr.StaticGraph(two_inputs, lambda inputs: torch.cuda._sleep(4 * SLOW_CYCLES))
    torch.cuda.synchronize()
    assert graph.run_async() == [] and not torch.cuda.current_stream().query()


def test_other_strides_copy_correctly(product):
    for a in (sample().t(), sample(8, 8)[::2, 1::2], sample(4).expand(4, 4), sample().requires_grad_()):
        b = sample()
        torch.testing.assert_close(product(a, b), a.detach() @ b)


def freed():
    tensor = sample()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (list, "takes 2 inputs, but got 1"),
        (lambda: [sample(4, 3)], r"Input 1 has shape \(4, 3\)"),
        (lambda: [sample().half()], "Input 1 has dtype float16"),
        (lambda: [sample().cpu()], "Input 1 has device cpu"),
        (lambda: [sample().to("meta")], "Input 1 has no data"),
        (lambda: [freed()], "Input 1 has no data"),
        (lambda: [3.0], "Input 1 must be an array"),
    ],
)
def test_a_bad_input_is_named_before_anything_is_copied(product, others, message):
    before = product.inputs[0].clone()
    with pytest.raises(gr.InputError, match=message):
        product.run([sample(), *others()])
    assert torch.equal(product.inputs[0], before)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "collected"])
def test_it_can_go_with_a_launch_in_flight(closed):
    weights = [sample()]
    want, held, address = weights[0].clone(), weakref.ref(weights[0]), weights[0].data_ptr()

    def run(inputs):
        torch.cuda._sleep(SLOW_CYCLES)
        return held() + 0 * inputs[0]

    graph = compat.CudaGraph(f_create_inputs=two_inputs, f_run=run, ref_objs=[weights.pop()])
    assert held().data_ptr() == address
    (result,) = graph.outputs
    result.zero_()
    graph.run_async(stream=torch.cuda.Stream())
    if closed:
        graph.close()
        graph.close()
        with pytest.raises(gr.GraphError, match="closed"):
            graph.run()
    else:
        del graph
        gc.collect()
    assert held() is None
    overwriters = [torch.zeros(4, 4, device="cuda") for _ in range(64)]
    torch.cuda.synchronize()
    assert torch.equal(result, want) and not overwriters[0].any()


def test_exit_is_clean_with_a_launch_in_flight(run_python):
    run_python(
        "-c",
        "import torch, graphreplay as gr\n"
        "run = lambda inputs: torch.cuda._sleep(200_000_000) or inputs[0] + 1\n"
        "graph = gr.StaticGraph(lambda: [torch.ones(4, device='cuda')], run)\n"
        "graph.run_async(stream=torch.cuda.Stream())\n"
        "print('done')",
    )


def test_a_graphed_function_that_runs_one_falls_back(product):
    fast = gr.graphed(lambda a: product(a, a) + 1)
    with pytest.warns(gr.FallbackWarning, match="a manual graph"):
        for _ in range(5):
            a = sample()
            torch.testing.assert_close(fast(a), a @ a + 1)
    assert kinds(fast) == ["foreign_code"]


def test_it_keeps_its_function_alive_and_sees_new_weights_under_autocast():
    layer = torch.nn.Linear(4, 4).cuda()
    held = weakref.ref(layer)
    with torch.autocast("cuda"), torch.no_grad():
        graph = gr.StaticGraph(sample, lambda inputs, layer=layer: layer(inputs[0]))
    del layer
    held().weight.data.mul_(3)
    x = sample()
    torch.testing.assert_close(graph(x).float(), held()(x).detach(), rtol=2e-2, atol=2e-2)
