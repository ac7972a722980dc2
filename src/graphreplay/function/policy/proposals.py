"""Writes out the `buckets=` or `dynamic=` that would stop a signature from changing."""

import ast
import re
from collections.abc import Sequence

_NUMBER = re.compile(r"-?(\d[\d.e+-]*|inf|nan)")
_MOST_SIZES = 6


def proposal(calls: Sequence[dict[str, str]]) -> str | None:
    """From the facts of recent calls. Only whole arguments, and items of a dict argument, can be named."""
    if not calls:
        return None
    varying = {
        fact: values
        for fact in calls[-1]
        if len(set(values := [call.get(fact, calls[-1][fact]) for call in calls])) > 1
    }
    numbers = tuple(
        name for name, values in varying.items() if name.isidentifier() and all(map(_NUMBER.fullmatch, values))
    )
    shapes = {
        fact.removesuffix(" shape"): list(map(ast.literal_eval, values))
        for fact, values in varying.items()
        if re.fullmatch(r"\w+((\.data)?\['\w+'\])? shape", fact)
    }
    options = [_buckets(shapes), f"dynamic={numbers!r}" if numbers else None]
    return f"Give graphed {' and '.join(filter(None, options))}." if any(options) else None


def _buckets(shapes: dict[str, list[tuple[int, ...]]]) -> str | None:
    names: dict[tuple[int, ...], str] = {}  # dimensions that change in step are one
    inputs: dict[str, object] = {}
    specs = []
    for path, seen in shapes.items():
        if len({len(shape) for shape in seen}) > 1:
            return None
        words = []
        for axis, sizes in enumerate(zip(*seen, strict=True)):
            if len(set(sizes)) > 1 and sizes not in names:
                usual = "seq" if axis else "batch"
                names[sizes] = f"size{len(names) + 1}" if usual in names.values() else usual
            words.append(names.get(sizes, "_"))
        specs.append(" ".join(words))
        argument, *key = re.findall(r"^\w+|(?<=')\w+(?=')", path)
        inputs[argument] = {**inputs.get(argument, {}), key[0]: specs[-1]} if key else specs[-1]  # type: ignore[dict-item]
    if not names:
        return None
    ladders = {name: _ladder(min(seen), max(seen)) for seen, name in names.items()}
    outputs = re.sub(r"( _)*$", " ...", specs[0], count=1)
    return f"buckets=graphreplay.Buckets({ladders!r}, {inputs!r}, {outputs!r}), with the result's own dimensions last"


def _ladder(smallest: int, largest: int) -> tuple[int, ...]:
    """With one size to spare, since few calls have been seen."""
    powers = range((max(smallest, 1) - 1).bit_length(), (largest - 1).bit_length() + 2)
    return tuple(1 << power for power in powers)[-_MOST_SIZES:]
