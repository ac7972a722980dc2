"""What the recorder writes, how a program prints, and what the interpreter and the rewrites make of it."""

import gc
import weakref

import pytest
import torch
from helpers.pytorch import executables

import graphreplay as gr
from graphreplay.frameworks.torch import tensor_words
from graphreplay.frameworks.torch.interpreter import Interpreter, tensor_on
from graphreplay.frameworks.torch.rewrites import Trials, rewrite
from graphreplay.ir.program import Kind, Op, buffers_of, walk

CPU = torch.device("cpu")


def recorded(function, *shapes, **options):
    fast = gr.graphed(function, backend="rehearsal", strict=True, **{"optimize": False} | options)
    for _ in range(4):
        fast(*(torch.rand(shape) + 1 for shape in shapes))
    assert gr.report(fast).replays == 2
    (executable,) = executables(fast)
    return executable.program


def statements(program):
    return [line.partition("  #")[0] for line in str(program).splitlines()]


def interpret(program, *arguments, state=()):
    """On buffers of its own, with nothing of the capture but the program."""
    given = {Kind.INPUT: arguments, Kind.STATE: state}
    older = (each for each in buffers_of([*program.setup, *program.body]) if each.kind in given)
    interpreter = Interpreter(program, {x: given[x.kind][x.number].untyped_storage() for x in older}, CPU)
    with interpreter.running():
        interpreter.run(program.setup)
        interpreter.run(program.body)
    return interpreter, [tensor_on(interpreter.storages[each.buffer], each) for each in program.outputs]


def test_ops_print_with_their_arguments_views_and_lines():
    weight = torch.ones(4, 3)

    def step(x):
        y = (x @ weight.t()).relu_()
        return y[:, 1::2].sum(0, dtype=torch.float64)

    program = recorded(step, (2, 3))
    assert statements(program) == [
        "t0:float32[2,4] = mm(in0:float32[2,3], state0:float32[3/1,4/3])",
        "relu_(t0:float32[2,4])",
        "t1:float64[2] = sum(t0+1:float32[2/4,2/2], [0], dtype=torch.float64)",
        "return [t1:float64[2]]",
    ]
    first_line = step.__code__.co_firstlineno
    assert [each.source.line - first_line for each in program.body] == [1, 1, 2]
    assert str(program).splitlines()[0].endswith(f"# test_program.py:{first_line + 1}")


def test_breaks_and_conditionals_print_in_their_places():
    def step(x):
        positive = x.all()
        y = gr.cond(positive, torch.sin, torch.cos, x)
        return y if positive else x

    assert statements(recorded(step, (2,))) == [
        "t0:bool[] = all(in0:float32[2])",
        "switch(t0:bool[])",
        "  case 0:",
        "    t1:float32[2] = cos(in0:float32[2])",
        "    t2:float32[2] = clone(t1:float32[2], memory_format=torch.contiguous_format)",
        "  case 1:",
        "    t3:float32[2] = sin(in0:float32[2])",
        "    copy_(t2:float32[2], t3:float32[2])",
        "break: _local_scalar_dense(t0:bool[]), expecting True",
        "return [t2:float32[2]]",
    ]


def test_a_buffer_is_never_confused_with_one_that_had_its_memory():
    def chain(x):
        for _ in range(50):
            x = x.sin()
        return x

    program = recorded(chain, (4,))
    assert [(repr(op.reads[0].buffer), repr(*op.makes)) for op in program.body[1:]] == [
        (f"t{n}", f"t{n + 1}") for n in range(49)
    ]
    assert program.escaping == {program.outputs[0].buffer}


def test_a_program_keeps_no_temporary_alive():
    storages = []

    @torch.library.custom_op("graphreplay_tests::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    program = recorded(lambda x: noted(x).sin(), (4,))
    for op in walk(program.body):
        assert not any(isinstance(each, torch.Tensor) for each in (*op.args, op.results))
    interpreter, _ = interpret(program, torch.zeros(4))
    storages += map(weakref.ref, interpreter.storages.values())
    assert sorted(map(repr, interpreter.storages)) == ["in0", "t1"]
    del interpreter, _
    gc.collect()
    assert not any(each() for each in storages)


def test_what_the_backward_pass_needs_escapes():
    weight = torch.ones(3, requires_grad=True)
    program = recorded(lambda x: ((x + 1).cos() * weight).sum(), (3,))
    assert sorted(op.name for op in program.body if program.escaping.intersection(op.makes)) == ["cos", "sum"]


def resized_out(x):
    return torch.add(x, 1, out=torch.empty(0)).mul(2)


def grown(x):
    y = (x * 2).resize_(2, 4)
    y[1] = x
    return y


def conjugated(x):
    z = torch.complex(x, x * 2)
    return torch.view_as_real(torch.dot(z.conj(), z.exp())) + z.conj().imag.sum()


def changed_literal(x):
    return torch.tensor([1.0, 2, 3, 4]).mul_(x)


def looping(x):
    return gr.while_loop(lambda y: y.sum() < 100, lambda y: (gr.cond(y[0] > 3, lambda y: y * 3, torch.exp, y),), (x,))[
        0
    ]


@pytest.mark.parametrize("function", [resized_out, grown, conjugated, changed_literal, looping])
def test_the_interpreter_gives_the_plain_results(function):
    program = recorded(function, (4,))
    for x in torch.rand(3, 4):
        assert torch.equal(*interpret(program, x.clone())[1], function(x))


def masked(x):
    mask = torch.ones(4, 4).tril()
    return torch.zeros(4, 4).add_(x * mask)


def test_folding_makes_a_new_program_and_leaves_the_old_one():
    program = recorded(masked, (4,))
    before = str(program)
    folded, notes = rewrite(program, {"folding"}, Trials())
    assert (str(program), notes) == (before, ["folded: 3 ops on constants run once"])
    assert [op.name for op in folded.setup] == ["ones", "tril", "zeros", "copy_"]
    assert [op.name for op in folded.body] == ["mul", "copy_", "add_"]
    x = torch.randn(4)
    assert torch.equal(*interpret(folded, x)[1], masked(x))


@pytest.mark.parametrize(
    "function",
    [torch.sin, lambda x: x + torch.rand(4), lambda x: x + torch.ones(2 << 20)[:4], lambda x: torch.empty(4).copy_(x)],
    ids=["no constant", "random", "large", "empty"],
)
def test_a_program_with_nothing_to_fold_stays_the_same_one(function):
    program = recorded(function, (4,))
    assert rewrite(program, {"folding"}, Trials()) == (program, [])


def test_the_gradients_of_a_convolution_become_two_ops_with_the_same_bits():
    def gradients(x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return torch.autograd.grad(torch.conv1d(x, weight).square().sum(), (x, weight))

    shapes = (2, 3, 8), (4, 3, 3)
    program, _ = rewrite(recorded(gradients, *shapes), {"rewiring"}, Trials())
    masks = [op.args[-1] for op in program.body if isinstance(op, Op) and op.name == "convolution_backward"]
    assert masks == [[True, False, False], [False, True, False]]
    arguments = [torch.randn(shape) for shape in shapes]
    inputs = sorted((each for each in buffers_of(program.body) if each.kind is Kind.INPUT), key=lambda x: x.number)
    in_order = [next(x for x in arguments if x.nbytes == buffer.nbytes) for buffer in inputs]
    assert all(map(torch.equal, interpret(program, *in_order)[1], gradients(*arguments)))


def test_swapping_memory_moves_every_tensor_on_a_storage():
    first, second = torch.zeros(3), torch.ones(5)
    view, address = first[1:], second.data_ptr()
    first.untyped_storage().resize_(0)
    assert tensor_words.can_swap_memory()
    tensor_words.swap_memory(first.untyped_storage(), second.untyped_storage())
    assert (second.untyped_storage().nbytes(), first.untyped_storage().nbytes(), first.data_ptr()) == (0, 20, address)
    del second
    assert view.tolist() == [1, 1]
