"""A call with many results that need gradients takes time in proportion to them, and keeps autograd's rules."""

import gc
import random
import weakref

import pytest
import torch
from helpers.loops import falls_back, gradients, replays, replays_both_passes
from helpers.work import lines_run
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

import graphreplay as gr

MANY, CALLS = 20, 6


class Clipped(torch.autograd.Function):
    """Its backward pass is not linear, so it must get its whole gradient at once."""

    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.5, 0.5)


def chain(layers, activation=torch.tanh):
    def states(x):
        found = [x]
        for layer in layers:
            found.append(activation(layer(found[-1]) + x))
        return found[1:]

    return states


def linears(device, count):
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(count)).to(device)


def recurrent(device, count, activation=torch.tanh):
    cell = linears(device, 1)
    return chain([cell[0]] * count, activation), cell


def layered(device, count):
    return chain(layers := linears(device, count)), layers


def heads(device, count):
    layers = linears(device, count + 1)
    trunk, *others = layers
    return lambda x: (lambda h: [head(h) for head in others])(trunk(x).tanh()), layers


def unbound(device, count):
    states, cell = recurrent(device, count)
    return lambda x: torch.stack(states(x)).unbind(), cell


def sliced(device, count):
    layer = nn.Linear(4, count).to(device)
    return lambda x: (lambda y: [y[:, column] for column in range(count)])(layer(x)), layer


PROGRAMS = {each.__name__: each for each in (recurrent, layered, heads, unbound, sliced)}
PROGRAMS["custom function"] = lambda device, count: recurrent(device, count, Clipped.apply)


def loss_of(results):
    return torch.stack(list(results)).sin().sum()


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_backward_graph_serves_all_results(graphed, device, rand, name):
    def loop(wrap):
        function, model = PROGRAMS[name](device, MANY)
        fast = wrap(function)
        for _ in range(CALLS):
            model.zero_grad()
            x = rand().requires_grad_()
            loss_of(fast(x)).backward()
            yield x.grad, gradients(model)

    report = replays_both_passes(graphed, loop, tolerance=1e-4)
    assert report.graphs[0].backward_replays == report.replays


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("with_inputs", [False, True])
def test_work_grows_with_the_results_and_no_faster(graphed, device, rand, name, with_inputs):
    def work(count):
        function, model = PROGRAMS[name](device, count)
        fast, inputs = graphed(function, optimize=False), list(model.parameters()) if with_inputs else None

        def call():
            with torch.autograd.set_multithreading_enabled(False):
                loss_of(fast(rand())).backward(inputs=inputs)

        lines = [lines_run(call) for _ in range(5)]
        assert gr.report(fast).graphs[0].backward_replays == 3
        return sum(lines), lines[-1]

    for small, large in zip(work(MANY), work(4 * MANY), strict=True):
        assert large < 4.4 * small


def test_the_parts_of_a_split_share_one_node(graphed, device, rand):
    fast = graphed(unbound(device, MANY)[0])
    for _ in range(4):
        parts = fast(rand())
    assert len({each.grad_fn for each in parts}) == 1 and gr.report(fast).replays == 2


def test_a_whole_step_that_returns_its_states(graphed, device, rand):
    def work(count):
        states, cell = recurrent(device, count)

        def step(x):
            cell.zero_grad()
            loss_of(found := states(x)).backward()
            return found

        fast = graphed(step, optimize=False)
        lines = sum(lines_run(fast, rand()) for _ in range(CALLS))
        assert gr.report(fast).replays
        return lines

    assert work(4 * MANY) < 4.4 * work(MANY)


def by_hook(results, loss, seen):
    results[7].register_hook(lambda gradient: seen.append(gradient.clone()) or -gradient)
    loss.backward()


def by_node_hook(results, loss, seen):
    results[7].grad_fn.register_prehook(lambda given: seen.append(given[0].clone()))
    loss.backward()


def by_retaining(results, loss, seen):
    for each in results:
        each.retain_grad()
    loss.backward()
    seen += [each.grad for each in results]


def by_inputs(results, loss, seen):
    seen += torch.autograd.grad(loss, [results[3], results[12]])


def by_edge(results, loss, seen):
    seen += torch.autograd.grad(loss, [get_gradient_edge(results[3])])


def by_a_hook_that_outlives_its_tensor(results, loss, seen):
    results[7].register_hook(torch.neg)
    results.clear()
    loss.backward()


@pytest.mark.parametrize("name", ["recurrent", "layered", "custom function"])
@pytest.mark.parametrize(
    "observe", [by_hook, by_node_hook, by_retaining, by_inputs, by_edge, by_a_hook_that_outlives_its_tensor]
)
def test_an_observed_result_gets_its_whole_gradient(graphed, device, rand, name, observe):
    def loop(wrap):
        function, model = PROGRAMS[name](device, MANY)
        fast = wrap(function)
        for _ in range(CALLS):
            results, seen = fast(rand()), []
            observe(results, sum(each.sum() for each in results), seen)
            yield seen, gradients(model)

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_a_pass_reaches_only_the_layers_before_its_results(graphed, device, rand):
    def loop(wrap):
        function, layers = layered(device, MANY)
        fast, choices, reached = wrap(function), random.Random(0), []
        for index, layer in enumerate(layers):
            layer.bias.register_post_accumulate_grad_hook(lambda _, index=index: reached.append(index))
        for _ in range(40):
            layers.zero_grad(), reached.clear()
            loss_of(choices.sample(fast(rand()), 2)).backward()
            yield sorted(reached), gradients(layers)

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_buffers_are_freed_unless_the_graph_is_retained(graphed, device, rand):
    def loop(wrap):
        function, cell = recurrent(device, MANY)
        fast = wrap(function)
        for _ in range(CALLS):
            results = fast(rand())
            results[9].sum().backward(retain_graph=True)
            fast(rand())
            results[9].square().sum().backward()
            yield gradients(cell)
            with pytest.raises(RuntimeError, match="a second time"):
                results[-1].sum().backward()

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_a_pass_that_fails_leaves_no_gradient_behind(graphed, device, rand):
    def fail(gradient):
        raise ValueError("in a hook")

    def loop(wrap):
        function, cell = recurrent(device, MANY)
        fast = wrap(function)
        for _ in range(CALLS):
            results = fast(rand())
            with results[0].register_hook(fail), pytest.raises(ValueError, match="in a hook"):
                loss_of(results).backward(retain_graph=True)
            cell.zero_grad()
            loss_of(results).backward()
            yield gradients(cell)

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_an_overwritten_weight_raises_only_where_it_is_needed(graphed, device, rand):
    def loop(wrap):
        function, layers = layered(device, MANY)
        fast = wrap(function)
        for _ in range(CALLS):
            results = fast(rand())
            with torch.no_grad():
                layers[10].weight.mul_(0.9)
            layers.zero_grad()
            results[9].sum().backward(retain_graph=True)
            yield gradients(layers)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                results[-1].sum().backward()

    replays_both_passes(graphed, loop, tolerance=1e-4)


def test_second_derivatives_and_checkpoints(graphed, device, rand):
    def loop(wrap):
        function, cell = recurrent(device, MANY)
        fast = wrap(function)
        for _ in range(CALLS):
            cell.zero_grad()
            x = rand().requires_grad_()
            (slope,) = torch.autograd.grad(loss_of(fast(x)), x, create_graph=True)
            slope.square().mean().backward()
            loss_of(checkpoint(fast, x, use_reentrant=False)).backward()
            yield x.grad, gradients(cell)

    replays_both_passes(graphed, loop, tolerance=1e-3)


def test_results_are_freed_without_the_collector(graphed, device, rand):
    fast = graphed(recurrent(device, MANY)[0])
    gc.disable()
    try:
        for _ in range(4):
            results = fast(rand())
            loss_of(results).backward()
        # Autograd's device thread lets go of a pass only after the caller has returned, but before it takes the next.
        rand().requires_grad_().sum().backward()
        ticket = weakref.ref(results[0].grad_fn.call[1])
        assert not ticket().deferred.passes
        del results
        assert ticket() is None and gr.report(fast).replays == 2
    finally:
        gc.enable()


@pytest.mark.parametrize("observed_calls", [1, CALLS])
def test_observing_all_of_very_many_results(graphed, device, rand, observed_calls):
    def loop(wrap):
        function, cell = recurrent(device, 70)
        fast = wrap(function)
        for call in range(3 + CALLS):
            results, seen = fast(rand()), []
            if 3 <= call < 3 + observed_calls:
                by_retaining(results, loss_of(results), seen)
            else:
                loss_of(results).backward()
            yield seen, gradients(cell)

    if observed_calls == 1:
        replays(graphed, loop, tolerance=1e-3)
    else:
        (reason,) = falls_back(graphed, loop, "gradients", "retain_grad", tolerance=1e-3).reasons
        assert reason.file == __file__


def test_a_hook_that_is_added_during_the_backward_pass(graphed, device, rand):
    def loop(wrap):
        function, cell = recurrent(device, MANY)
        fast = wrap(function)
        for _ in range(CALLS):
            states = fast(rand())
            states[-2].register_hook(lambda _, earlier=states[-4]: earlier.register_hook(torch.neg) and None)
            states[-1].sum().backward()
            yield gradients(cell)

    replays(graphed, loop)
