"""Finding arguments by name, however they were passed."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from graphreplay.errors import InputError


class NamedArguments:
    def __init__(self, function: Callable[..., Any], names: Iterable[str], option: str) -> None:
        try:
            declared = inspect.signature(function).parameters
        except (TypeError, ValueError):
            declared = inspect.signature(lambda **keywords: None).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in declared.values())
        positional = [name for name, each in declared.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._positions = {name: positional.index(name) if name in positional else None for name in names}
        if unknown := [name for name in self._positions if name not in declared and not takes_any]:
            raise InputError(f"{option} names the argument '{unknown[0]}', but the function takes {list(declared)}.")
        self.defaults = {
            name: declared[name].default
            for name in self._positions.keys() & declared.keys()
            if declared[name].kind is not inspect.Parameter.POSITIONAL_ONLY
        }

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {
            name: kwargs[name] if position is None or position >= len(args) else args[position]
            for name, position in self._positions.items()
            if name in kwargs or (position is not None and position < len(args))
        }

    def replaced(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], values: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        positional, keywords = list(args), dict(kwargs)
        for name, value in values.items():
            if (position := self._positions[name]) is not None and position < len(args):
                positional[position] = value
            else:
                keywords[name] = value
        return tuple(positional), keywords
