"""CuPy's kernels in PyTorch's autograd."""

import threading

import pytest
import torch
from helpers import assert_same, counts
from helpers.cupy_arrays import cp
from helpers.generators import seed_host_inputs

import graphreplay as gr

from .shared import as_tensor, tensor

pytestmark = pytest.mark.gpu


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return as_tensor(cp.square(cp.asarray(x.detach())))

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return as_tensor(2 * cp.asarray(x.detach()) * cp.asarray(gradient.detach().contiguous()))


@pytest.mark.parametrize("whole_step", [True, False])
def test_a_cupy_kernel_under_autograd(whole_step):
    runs = []
    for wrap in (lambda function: function, gr.graphed):
        weight = torch.full((32,), 0.5, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.01)
        loss_of = lambda x, weight=weight: Square.apply(Square.apply(weight * x) - 1).sum()  # noqa: E731
        inner = loss_of if whole_step else wrap(loss_of)

        def step(x, optimizer=optimizer, inner=inner):
            optimizer.zero_grad()
            inner(x).backward()
            optimizer.step()

        outer = wrap(step) if whole_step else step
        seed_host_inputs(0)
        for _ in range(9):
            outer(tensor())
        runs.append(weight.detach())
    assert_same(*runs, tolerance=0)
    assert gr.report(outer if whole_step else inner).replays >= 5


class SquareByTorch(Square):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("function", [Square, SquareByTorch])
def test_a_cupy_kernel_in_a_backward_pass_that_is_on_another_stream(function, create_graph):
    """The forward pass is captured by a lone thread, and so on another stream than a later capture may be."""
    weight, done = torch.full((32,), 0.5, device="cuda", requires_grad=True), threading.Event()

    def loss_of(x):
        return function.apply((weight * x).sin() - 1).cos().sum()

    fast, thread = gr.graphed(loss_of), threading.Thread(target=done.wait)
    try:
        for call in range(7):
            x = tensor()
            losses = fast(x), loss_of(x)
            if call == 2 and function is Square:
                thread.start()
            got, want = (torch.autograd.grad(each, weight, create_graph=create_graph)[0].detach() for each in losses)
            assert_same(got, want, tolerance=0)
    finally:
        done.set()
    assert gr.report(fast).replays == 5


def test_a_tensor_that_cupy_only_reads_can_still_be_differentiated():
    fast = gr.graphed(lambda x, a: cp.asarray(x) + a + cp.asarray(x * 2), strict=True)
    weight = torch.ones(32, device="cuda", requires_grad=True)
    for _ in range(6):
        x = torch.ones(32, device="cuda")
        loss = (weight * x).sum()
        fast(x, cp.ones(32, cp.float32))
        loss.backward()
    assert weight.grad.tolist() == [6] * 32
    assert counts(fast) == (1, 4, 2)
