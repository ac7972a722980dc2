"""The bytecode reader, checked against the syntax tree on real modules of whichever Python runs it."""

import ast
import dis
import importlib
import inspect
from types import CodeType

import pytest

from graphreplay.function.state.bytecode import Constant, Route
from graphreplay.function.state.code import call_sites, facts_of

MODULES = ["argparse", "dataclasses", "inspect", "unittest.mock", "asyncio.base_events", "torch.nn.modules.module"]


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def meanings(node):
    """What an argument may be read as. The compiler copies a call into each arm of a choice."""
    if isinstance(node, ast.IfExp):
        return meanings(node.body) + meanings(node.orelse)
    if isinstance(node, ast.BoolOp):
        return [each for value in node.values for each in meanings(value)]
    if isinstance(node, ast.Name):
        return [Route(node.id), Route(node.id, is_global=True), Constant(__debug__)]
    if isinstance(node, ast.Attribute):
        return [each._replace(steps=(*each.steps, node.attr)) for each in meanings(node.value) if type(each) is Route]
    return [Constant(node.value)] if isinstance(node, ast.Constant) else []


@pytest.mark.parametrize("name", MODULES)
def test_arguments_are_those_of_the_source(name):
    source = inspect.getsource(importlib.import_module(name))
    calls = {
        (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset): node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    known = 0
    for code in codes_in(compile(source, name, "exec")):
        facts_of(code)
        positions = {each.offset: tuple(each.positions) for each in dis.get_instructions(code)}
        for offset, site in call_sites(code).items():
            node = calls.get(positions[offset])
            if node is None or len(node.args) != len(site.arguments):
                continue
            for argument, operand in zip(node.args, site.arguments, strict=True):
                names = (operand.variable, *operand.steps) if type(operand) is Route else ()
                is_chain = names and all(type(each) is str and "__" not in each[1:-1] for each in names)
                if is_chain or (type(operand) is Constant and isinstance(operand.value, str)):
                    known += 1
                    assert operand in meanings(argument), ast.unparse(node)
    assert known > 100


def test_a_docstring_names_nothing_but_a_first_constant_does():
    def documented():
        """a.b"""

    def bare():
        return "c.d"

    assert (facts_of(documented.__code__).names, facts_of(bare.__code__).names) == (set(), {"c", "d"})
