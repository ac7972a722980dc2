"""The reason for signatures that keep changing, with the fix that suits what changes in them."""

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any

from graphreplay.function.values.signature import CONSTANT, NUMBER, STATE, Facts
from graphreplay.reasons import Reason, reason_here

_NUMBER = re.compile(r"-?(\d[\d.e+-]*|inf|nan)")
_PAD = "Pad that argument to a few shapes before the call, as a tokenizer's pad_to_multiple_of does."
_DENSE = "Pass a dense tensor: convert that argument before the call."
_TO_TENSOR = "Do that to the array before the call, or pass a tensor in its place."
_FEW_VALUES = "Move that use of the number out of the graphed function, or keep the number to a few values."
# Of the ways in which a capture can lose track of a number, these want a plain one.
_AS_PLAIN = re.compile("it becomes|as an index")


class Proposals:
    """`fixed` says, by its token's position, how a capture used each argument that it could not follow."""

    def __init__(self, facts: Callable[[Any], Facts], fixed: dict[int, str], has_buckets: bool) -> None:
        self.facts, self._fixed, self._has_buckets = facts, fixed, has_buckets

    def reason(self, kind: str, message: str, keys: Sequence[Any]) -> Reason:
        """`keys` are the signatures of some recent calls."""
        calls = list(map(self.facts, keys))
        seen = {fact: [call.get(fact, last) for call in calls] for fact, last in (calls[-1] if calls else {}).items()}
        # A new object can have the address of the one before it.
        varying = {fact: values for fact, values in seen.items() if len(set(values)) > 1}
        varying = varying or {fact: values for fact, values in seen.items() if values[-1].startswith("the ")}
        uses = {name: how for name, how in (self._uses(keys[-1]) if keys else {}).items() if name in varying}
        message += "".join(f"; {name} needs a graph for each value, since {how}" for name, how in [*uses.items()][:1])
        return reason_here(kind, message, _fix(varying, uses, self._has_buckets))

    def _uses(self, key: Any) -> dict[str, str]:
        """By the argument's name, which is that of the fact that changes with its token."""
        tokens, facts, uses = key[0], self.facts(key), {}
        for position, how in self._fixed.items():
            if position < len(tokens) and any(tokens[position][0] is tag for tag in (CONSTANT, NUMBER, STATE)):
                marked = (*tokens[:position], (CONSTANT, object, object()), *tokens[position + 1 :])
                uses.update({name: how for name, _ in self.facts((marked, *key[1:])).items() - facts.items()})
        return uses


def _fix(varying: dict[str, list[str]], uses: dict[str, str], has_buckets: bool) -> str | None:
    """`dynamic` can name only whole arguments."""
    numbers = [name for name, values in varying.items() if _NUMBER.fullmatch(values[-1])]
    shapes = [values for fact, values in varying.items() if fact.endswith(" shape")]
    can_pad = shapes and not has_buckets and all(len({len(ast.literal_eval(x)) for x in each}) == 1 for each in shapes)
    dynamic = tuple(name for name in numbers if name.isidentifier() and name not in uses)
    buckets = 'buckets="auto"' if can_pad else None
    options = " and ".join(filter(None, [buckets, f"dynamic={dynamic!r}" if dynamic else None]))
    fixes = [f"Give graphed {options}."] if options else []
    for name, values in varying.items():
        if name in numbers and name in uses:
            fixes.append(_FEW_VALUES)
            # A whole number may well be a size, even where an op is given it.
            is_real = not values[-1].lstrip("-").isdigit()
            if name.isidentifier() and is_real and not _AS_PLAIN.search(uses[name]):
                fixes.append(f"If a 0-d tensor would do there, give graphed dynamic={(name,)!r} instead.")
        elif values[-1].startswith("the ndarray "):
            fixes.append(_TO_TENSOR)
        elif values[-1].startswith("the Tensor "):
            fixes.append(_DENSE)
        elif values[-1].startswith("any ndarray ") or (name.endswith(" shape") and not buckets):
            fixes.append(_PAD)
    return " ".join(dict.fromkeys(fixes)) or None
