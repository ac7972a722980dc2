"""Signatures as text, and how one differs from another."""

from collections.abc import Iterable
from typing import Any

from graphreplay.backend import Arrays, Backend
from graphreplay.function.values.containers import ContainerType
from graphreplay.function.values.signature import (
    CONSTANT,
    HIDDEN,
    METHOD,
    NUMBER,
    REPEAT,
    STATE,
    Function,
    argument_names,
    paths,
)

Facts = dict[str, str]  # a signature as text, by the name of each part

_SETTING = "the setting "


def facts_of_call(function: Function, backend: Backend, key: Any) -> Facts:
    tokens, keywords, ambient, user_key, phase_key = key
    names = argument_names(function, _count_values(tokens) - len(keywords), keywords)
    facts = describe(tokens, names, backend.arrays)
    facts.update(
        (f"{_SETTING}'{name}'", str(value)) for name, value in zip(backend.ambient_names, ambient, strict=True)
    )
    facts[f"{_SETTING}key="] = repr(user_key)
    facts[f"{_SETTING}phase(key=)"] = repr(phase_key)
    return facts


def summary(facts: Facts) -> str:
    parts = [
        f"{path}: {facts[path + ' dtype']} {facts[path + ' shape']}" if text == "an array" else f"{path}={text}"
        for path, text in facts.items()
        if not path.startswith(_SETTING) and facts.get(path.rpartition(" ")[0]) != "an array"
    ]
    return ", ".join(parts[:8] + ["..."] * (len(parts) > 8)) or "no arguments"


def nearest_difference(facts: Facts, others: list[Facts]) -> str:
    if not others:
        return ""
    nearest = min(reversed(others), key=lambda other: len(other.items() ^ facts.items()))
    return "; ".join(differences(nearest, facts)[:3]) or _unseen_difference(facts)


def _unseen_difference(facts: Facts) -> str:
    """A new object can have the address of the one before it."""
    objects = [
        f"{path} is a new {text.split()[1]}"
        for path, text in facts.items()
        if text.startswith("the ") and " at 0x" in text
    ]
    return objects[0] if objects else "its keywords came in another order"


def _count_values(tokens: Iterable[Any]) -> int:
    """How many values were flattened to give these tokens."""
    return sum(
        1 - (token[1].length + len(token[1].attributes) if type(token[0]) is ContainerType else 0) for token in tokens
    )


def describe(tokens: Iterable[Any], names: Iterable[str], arrays: Arrays) -> Facts:
    """The tokens of the values with these names, as text: {'batch["ids"] shape': '(4, 128)', ...}."""
    facts: Facts = {}
    for path, token in paths(tokens, names):
        _describe_token(token, path, arrays, facts)
    return facts


def _describe_token(token: Any, path: str, arrays: Arrays, facts: Facts) -> None:
    tag = token[0]
    if type(tag) is ContainerType:
        facts[path] = f"a {tag.cls.__name__} of {len(token[1].keys or token[1].labels())}"
    elif tag is CONSTANT or tag is NUMBER:
        facts[path] = token[2] if tag is NUMBER and type(token[2]) is str else repr(token[2])[:60]
    elif tag is STATE or tag is METHOD:
        facts[path] = f"the {token[1].__name__} at {token[2]:#x}"
    elif tag is REPEAT:
        facts[path] = f"the same object as another argument (number {token[1] + 1})"
    elif tag is HIDDEN:
        facts[path] = f"a {token[1].__name__}"
    else:
        facts[path] = "an array"
        facts.update({f"{path} {name}": text for name, text in arrays.format(token).items()})


def differences(before: Facts, after: Facts) -> list[str]:
    found = [(key, before[key], after[key]) for key in after if key in before and before[key] != after[key]]
    # A new shape brings new strides, which would only repeat the news.
    reshaped = {key.removesuffix(" shape") for key, _, _ in found}
    lines = [
        f"{key} went from {old} to {new}"
        for key, old, new in found
        if not (key.endswith(" strides") and key.removesuffix(" strides") in reshaped)
    ]
    return lines or [
        f"{key} is {'new' if key in after else 'gone'}"
        for key in [*after, *before]
        if (key in after) != (key in before)
    ]
