"""The expressions that remake a call's Python results and effects, and those that a capture builds."""

import dataclasses
import operator

import pytest
import torch

import graphreplay as gr
from graphreplay.function.state.places import Attributes, Items
from graphreplay.function.values.containers import container_type
from graphreplay.function.wrapper import engine_of
from graphreplay.ir.expr import Apply, Arg, Assign, Build, Const, Epilogue, Output, Refill, Rewrite


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def like(example, *parts):
    container = container_type(type(example))
    return Build(container, container.split(example)[0], list(parts))


def returning(result):
    return Epilogue((), (), (), (), result)


@pytest.mark.parametrize(
    ("expr", "text", "value"),
    [
        (Const("text"), "'text'", "text"),
        (Arg(1), "arg1", 20),
        (Output(0), "out0", 1),
        (Apply(operator.add, [Arg(0), Output(1)]), "add(arg0, out1)", 12),
        (like((0, 0), Output(1), Const(None)), "tuple(out1, None)", (2, None)),
        (like({"a": 0}, like([0], Arg(0))), "dict('a': list(arg0))", {"a": [10]}),
        (like({7}), "set(7)", {7}),
        (like(Pair(0, 0), Output(0), Arg(0)), "Pair(first=out0, second=arg0)", Pair(1, 10)),
    ],
)
def test_text_and_value(expr, text, value):
    assert str(expr) == text
    assert expr.evaluate([10, 20], [1, 2], {}) == value


@pytest.mark.parametrize("shared", [like([0], Output(0)), Apply(list, [], once=True)], ids=["build", "apply"])
def test_an_object_is_made_once_in_each_replay(shared):
    run = returning(like((0, 0), shared, shared)).compile()
    first, second = run([], [1]), run([], [1])
    assert first[0] is first[1] and first[0] is not second[0]


def test_a_container_may_hold_itself():
    loop = like([0])
    loop.parts.append(loop)
    value = loop.evaluate([], [], {})
    assert value[0] is value and str(loop) == "list(...)"


@pytest.mark.parametrize(("positions", "expected"), [((0, 1), (1, 2)), ((1, 0), (2, 1)), ((0, 0), (1, 1)), ((), ())])
def test_a_compiled_tuple_has_only_its_own_outputs_in_its_own_order(positions, expected):
    assert returning(like(positions, *map(Output, positions))).compile()([], [1, 2, 3]) == expected


def test_effects_share_their_objects_with_the_result():
    state, log, argument, box = Pair(None, None), ["old"], [None, None], like([0], Output(0))
    epilogue = Epilogue(
        [Assign("state.first", Attributes(vars(state)), "first", box)],
        [Rewrite("log", Items(log), {0: "old"}, {0: Const("old"), 1: Output(0)})],
        [Refill(Arg(0), like([0], box))],
        [],
        like((0,), box),
    )
    (result,) = epilogue.compile()([argument], [5])
    assert result == [5] and state.first is result and argument[0] is result and len(argument) == 1
    assert log == ["old", 5]
    assert str(epilogue).splitlines() == [
        "state.first = list(out0)",
        "log[:] = {0: 'old', 1: out0}",
        "arg0[:] = list(list(out0))",
        "return tuple(list(out0))",
    ]


def test_a_graph_keeps_the_expressions_of_its_call():
    state = Pair(None, None)

    def step(batch):
        state.first = batch["x"] + 1
        batch["y"] = state.first * 2
        return {"loss": batch["y"].sum(), "batch": batch, "name": "step"}

    fast = gr.graphed(step, backend="rehearsal", strict=True)
    for _ in range(5):
        fast({"x": torch.ones(2)})
    ((_, graph),) = engine_of(fast).table.graphs()
    assert str(graph.epilogue).splitlines() == [
        "state.first = out0",
        "arg0[:] = dict('x': arg1, 'y': out1)",
        "return dict('loss': out2, 'batch': arg0, 'name': 'step')",
    ]
