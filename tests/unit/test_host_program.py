"""Merging two steps of a host program."""

import operator

import pytest

from graphreplay.ir.host import VARIABLES, HostProgram, HostStep

FIRST, NEGATED, TEXT, OTHER = range(4, 8)


@pytest.mark.parametrize(("user", "has_other_use", "text"), [(str, False, "3"), (str, True, "-3"), (repr, False, "-3")])
def test_only_a_value_with_that_one_use_is_merged_away(user, has_other_use, text):
    program = HostProgram()
    program.constants += [None] * 4
    program.stages[0].steps += [
        HostStep(FIRST, operator.itemgetter(0), (VARIABLES,)),
        HostStep(NEGATED, operator.neg, (FIRST,)),
        HostStep(TEXT, str, (NEGATED,)),
    ]
    program.stages[0].uploads += [HostStep(OTHER, abs, (NEGATED,))] * has_other_use
    program.merge(NEGATED, user, format)
    assert program.begin([3], [])
    assert (program.values[TEXT], program.values[NEGATED]) == (text, None if text == "3" else -3)
