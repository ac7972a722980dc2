"""The private calls that training relies on. Those into torch.distributed are tested by the ranks."""

import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from graphreplay.frameworks.torch import private, private_autograd, tensor_words
from graphreplay.memory_words import READABLE, word_at


def leaf():
    return torch.ones(2, requires_grad=True)


def test_a_swap_exchanges_histories_and_keeps_objects():
    first, second = leaf(), leaf() * 2
    private_autograd.swap_tensors(first, second)
    assert first.grad_fn is not None and second.grad_fn is None


def test_nodes_are_numbered_and_described():
    number = private_autograd.next_node_number()
    node = leaf().double().grad_fn
    blank = private_autograd.blank_for(node, 0, torch.device("cpu"))
    assert private_autograd.node_number(node) == number and not private_autograd.is_python_node(node)
    assert (blank.shape, blank.dtype) == ((2,), torch.float64)


def test_a_backward_pass_shows_its_request():
    requests, x = [], leaf()

    def hook(frame, event, builtin):
        if event == "c_call" and builtin.__name__ == "run_backward":
            assert private_autograd.BACKWARD_TRIGGER in frame.f_code.co_names
            requests.append(private_autograd.backward_request(frame))

    y = x.square().sum()
    sys.setprofile(hook)
    try:
        torch.autograd.grad(y, x, retain_graph=True)
        y.backward()
    finally:
        sys.setprofile(None)
    assert [(each.roots[0] is y, each.retains_graph, len(each.inputs), each.accumulates) for each in requests] == [
        (True, True, 1, False),
        (True, False, 0, True),
    ]


def test_our_backward_pass_retains_the_graph():
    x, seen = leaf(), []
    y = x.square()
    y.register_hook(
        lambda _: seen.append((private_autograd.is_in_backward(), private_autograd.backward_retains_graph()))
    )
    assert private_autograd.run_backward((y,), (torch.ones(2),), (x,), False)[0].tolist() == [2, 2]
    y.sum().backward()
    assert seen == [(True, True), (True, False)] and not private_autograd.is_in_backward()


def test_a_checkpoint_and_its_recomputation_have_one_record():
    seen = []

    def square(x):
        seen.append((private_autograd.saved_tensor_hooks_kind(), *private_autograd.checkpoint_frame()))
        return x * x

    checkpoint(square, leaf(), use_reentrant=False).sum().backward()
    (kind, region, first), (_, same_region, second) = seen
    assert (kind, first) == ("checkpoint", None) and region is same_region and second is not None
    with torch.autograd.graph.save_on_cpu():
        assert private_autograd.saved_tensor_hooks_kind() == "other"
    assert private_autograd.saved_tensor_hooks_kind() is None


def test_a_reentrant_checkpoint_names_its_backward_pass():
    assert {"autograd", "backward"} <= private_autograd.backward_names(
        checkpoint(torch.sin, leaf(), use_reentrant=True).grad_fn
    )


def test_parts_of_a_block_are_no_views_and_clones_are_exact():
    part = private.reinterpret(torch.arange(8.0), (2, 2), (1, 2), 4)
    assert part.tolist() == [[4, 6], [5, 7]] and private.base_of(part) is None
    odd = torch.tensor([-0.0, 1e-45, torch.inf])
    assert torch.equal(private.clone_all([odd])[0].view(torch.int32), odd.view(torch.int32))


@pytest.mark.skipif(not READABLE, reason="needs CPython's memory layout")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("grad", lambda x: x.sum().backward()),
        (private_autograd.GRADIENT_HOOKS[0], lambda x: x.register_hook(torch.neg)),
        (private_autograd.GRADIENT_HOOKS[1], lambda x: x.register_post_accumulate_grad_hook(print)),
    ],
)
def test_a_word_changes_with_each_linked_attribute(name, change):
    x = leaf()
    (address,) = tensor_words.attribute_words(x, name)[-1]
    before = word_at(address)
    change(x)
    assert word_at(address) != before
