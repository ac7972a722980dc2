"""Guards read CPython's and PyTorch's memory to be quick. They must notice the same changes when they cannot."""

import random
import sys
from collections import OrderedDict

import pytest
import torch

from graphreplay.frameworks.torch import tensor_words
from graphreplay.frameworks.torch.arrays import TorchArrays
from graphreplay.function.state import dict_words, words
from graphreplay.function.state.guards import Guards
from graphreplay.function.state.places import Entries, Names
from graphreplay.function.state.walk import Walk
from graphreplay.function.state.watches import Contents, Variables


class Slotted:
    __slots__ = ("value",)


class State:
    shared = 1

    def __init__(self):
        self.number, self.items, self.members = 1.5, [1, 2], {1}
        self.table, self.ordered = {"a": 1}, OrderedDict(a=1, b=2)
        self.tensor, self.slotted, self.unnamed = torch.ones(2, 3), Slotted(), None
        self.slotted.value, self.crowd = 1, set(range(100))


class Other(State):
    pass


def assign_often(state):
    # A hot loop takes the interpreter's specialized path for the last assignment too.
    for value in [1.5] * 500 + [2.5]:
        state.number = value


CHANGES = {
    "attribute": assign_often,
    "new attribute": lambda s: setattr(s, "new", 1),
    "class": lambda s: setattr(s, "__class__", Other),
    "whole dict": lambda s: setattr(s, "__dict__", {**vars(s), "number": 0}),
    "slot": lambda s: setattr(s.slotted, "value", 2),
    "list item": lambda s: s.items.__setitem__(1, 3),
    "list length": lambda s: s.items.extend(range(1000)),
    "set member": lambda s: s.members.symmetric_difference_update({1, 2}),
    "member of a large set": lambda s: s.crowd.symmetric_difference_update({1, 1001}),
    "dict value": lambda s: s.table.update(a=2),
    "dict order": lambda s: s.ordered.move_to_end("a"),
    "storage": lambda s: setattr(s.tensor, "data", torch.ones(2, 3)),
    "freed storage": lambda s: s.tensor.untyped_storage().resize_(0),
    "dtype": lambda s: setattr(s.tensor, "data", s.tensor.view(torch.int32)),
    "shape": lambda s: s.tensor.resize_(2, 2),
    "rank": lambda s: s.tensor.unsqueeze_(2),
    "strides": lambda s: s.tensor.as_strided_((2, 3), (1, 2)),
    "requires_grad": lambda s: s.tensor.requires_grad_(),
    "history": lambda s: s.tensor.add_(torch.ones(3, requires_grad=True)),
    "tensor attribute": lambda s: setattr(s.tensor, "scale", 2),
}


@pytest.fixture(params=["words", "no dict versions", "no words"])
def armed(request, monkeypatch):
    if request.param != "words":
        monkeypatch.setattr(words, "dict_version", lambda: None)
        monkeypatch.setattr(dict_words, "IS_KNOWN", False)
    if request.param == "no words":
        for name in ("class_pointer", "cell_contents", "list_fields", "function_field", "slot_fields", "set_fields"):
            monkeypatch.setattr(words, name, lambda *args: None)
        monkeypatch.setattr(tensor_words, "offsets", lambda: None)
    state, walk = State(), Walk(TorchArrays(), (), trust_extensions=False)
    walk.add(state, "state")
    walk.open_all()
    guards = Guards(walk.watches, quick=True)
    assert guards.hold() and guards.hold()
    return state, guards


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(armed, change):
    state, guards = armed
    CHANGES[change](state)
    assert not guards.hold()
    assert guards.changes()


def test_equal_values_pass_and_a_later_change_is_still_noticed(armed):
    state, guards = armed
    for _ in range(5):
        state.number, state.items[0], state.slotted.value = float("1.5"), 1, 1
        state.tensor.add_(1)
        assert guards.hold()
    state.number = float("2.5")
    assert not guards.hold()
    state.number = 1.5
    assert guards.hold()


def edit(rng, holder, table):
    key, value = rng.choice(["a", "b", "c", f"k{rng.randrange(40)}"]), rng.choice([1, 2, None])
    steps = [
        lambda: setattr(holder, key, value),
        lambda: hasattr(holder, key) and delattr(holder, key),
        lambda: table.__setitem__(key if rng.random() < 0.95 else 7, value),
        lambda: key in table and table.__setitem__(key, table.pop(key)),
        lambda: table.pop(key, None),
        lambda: table and table.popitem(),
        lambda: rng.random() < 0.2 and (kept := dict(table), table.clear(), table.update(reversed(kept.items()))),
    ]
    rng.choice(steps)()


def verdict_after_edits(watch, rng, holder, table):
    guards = Guards([watch], quick=True)
    assert guards.hold()
    for _ in range(rng.choice([1, 2, 3, 20])):
        edit(rng, holder, table)
    verdict = guards.hold()
    assert verdict == watch.holds()
    return verdict


@pytest.mark.parametrize("kind", ["instance", "dict", "ordered"])
def test_guards_on_a_dict_agree_with_a_comparison_after_any_edits(kind):
    rng, verdicts = random.Random(0), []
    for _ in range(400):
        holder = type("Holder", (), {})()
        holder.a, holder.b = 1, 2
        table = {"instance": vars(holder), "dict": {"a": 1}, "ordered": OrderedDict(a=1, b=2)}[kind]
        for _ in range(rng.randrange(30)):
            edit(rng, holder, table)
        watch = Contents("table", Entries(table))
        verdicts.append(verdict_after_edits(watch, rng, holder, table))
    assert 20 < sum(verdicts) < 380


def test_guards_on_some_variables_agree_with_a_comparison_after_any_edits():
    rng, verdicts = random.Random(0), []
    for _ in range(1500):
        holder, table = State(), {f"v{number}": 1 for number in range(rng.choice([1, 4, 200]))}
        for _ in range(rng.randrange(30)):
            edit(rng, holder, table)
        watch = Variables("module", Names(table))
        for name in ("a", "b", "v0", f"k{rng.randrange(40)}"):
            watch.add(name)
        verdicts.append(verdict_after_edits(watch, rng, holder, table))
    assert 200 < sum(verdicts) < 1300


@pytest.mark.parametrize("size", [3, 80, 1000])
def test_a_variable_is_noticed_when_it_takes_the_place_of_another(size):
    """The new table has the counts of the old one, and usually its address."""
    for name in (f"absent{number}" for number in range(100)):
        table = dict.fromkeys(names := [f"v{number}" for number in range(size)])
        watch = Variables("module", Names(table))
        watch.add(name)
        guards = Guards([watch], quick=True)
        table.clear()
        table.update(zip(names, [None] * size, strict=True))
        assert guards.hold()
        table.clear()
        table.update(zip([*names[:-1], name], [None] * size, strict=True))
        assert not guards.hold()


def test_only_the_named_variables_of_a_large_module_are_read():
    assert sum(map(len, Names(vars(random), ["choice", "absent"]).words())) < len(vars(random)) / 2


def test_dicts_are_guarded_by_their_words():
    state = State()
    assert all(Entries(each).words() for each in (vars(state), state.table, state.ordered, {}, {1: 2}))


def test_the_layouts_of_this_interpreter_and_this_pytorch_are_found():
    assert tensor_words.offsets() is not None
    assert None not in (words.class_pointer(), words.cell_contents(), words.list_fields(), words.ordered_dict_state())
    assert words.set_fields() is not None
    assert (words.dict_version() is not None) == (sys.version_info < (3, 13))
