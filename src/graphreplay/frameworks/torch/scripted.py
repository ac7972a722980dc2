"""The attributes of a TorchScript module, which live in C++."""

from collections.abc import Callable
from typing import Any

from graphreplay.frameworks.torch import private


class _List(tuple[Any, ...]):
    """TorchScript gives a new list on each read. As tuples, two reads compare by their items."""

    __slots__ = ()


class _Dict(tuple[Any, ...]):
    __slots__ = ()


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return _Dict((key, _frozen(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return (_List if type(value) is list else tuple)(map(_frozen, value))
    return value


def _thawed(value: Any) -> Any:
    if type(value) is _Dict:
        return {key: _thawed(item) for key, item in value}
    if type(value) in (_List, tuple):
        return (list if type(value) is _List else tuple)(map(_thawed, value))
    return value


def attributes_of(value: object) -> tuple[Callable[[], dict[str, Any]], Callable[[str, Any], None]] | None:
    module = private.script_module_of(value)
    if module is None:
        return None

    def read() -> dict[str, Any]:
        attributes = private.script_attributes(module)
        return {name: _frozen(each) for name, each in attributes if private.script_module_of(each) is None}

    def write(path: str, new: Any) -> None:
        *parents, name = path.split(".")
        owner = module
        for parent in parents:
            owner = owner.getattr(parent)
        owner.setattr(name, _thawed(new))

    return read, write
