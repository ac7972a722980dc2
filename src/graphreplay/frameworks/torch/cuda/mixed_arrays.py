"""Tensors and the adapted libraries' arrays, as one kind."""

import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from graphreplay.frameworks.adapted.arrays import AdaptedArrays
from graphreplay.frameworks.torch.arrays import TorchArrays
from graphreplay.frameworks.torch.ops import tensors_in

_TORCH = TorchArrays()


def _by_its_library(name: str) -> Any:
    for_tensors = getattr(_TORCH, name)

    def method(self: "MixedArrays", array: Any, *others: Any, **keywords: Any) -> Any:
        chosen = for_tensors if isinstance(array, torch.Tensor) else getattr(self._adapted, name)
        return chosen(array, *others, **keywords)

    return method


class MixedArrays(TorchArrays):
    placement, put_back, words, linked, not_copied, write_count = map(
        _by_its_library, ("placement", "put_back", "words", "linked", "not_copied", "write_count")
    )
    describe, copy, alias, before_writes, write, resized, narrowed = map(
        _by_its_library, ("describe", "copy", "alias", "before_writes", "write", "resized", "narrowed")
    )
    scale_of, scaled_difference, difference = map(_by_its_library, ("scale_of", "scaled_difference", "difference"))

    def __init__(self) -> None:
        self._adapted = AdaptedArrays()
        self.refresh()

    def refresh(self) -> None:
        adapted = self._adapted
        adapted.refresh()
        self.array_types, self.launchers = _TORCH.array_types + adapted.array_types, adapted.launchers
        self.framework_modules, self.internals = (
            _TORCH.framework_modules + adapted.framework_modules,
            _TORCH.internals + adapted.internals,
        )

    def is_compiler(self, code: CodeType, module: dict[str, Any]) -> bool:
        return self._adapted.is_compiler(code, module) or _TORCH.is_compiler(code, module)

    def is_adapted(self, array: Any) -> bool:
        return not isinstance(array, torch.Tensor)

    def objection(self, name: str) -> Any:
        return self._adapted.objection(name)

    def attributes_of(self, value: object) -> Any:
        return self._adapted.attributes_of(value) or _TORCH.attributes_of(value)

    def understands(self, value: object) -> bool:
        return super().understands(value) or self._adapted.understands(value)

    def format(self, description: tuple[Any, ...]) -> dict[str, str]:
        return (self._adapted if isinstance(description[1], type) else _TORCH).format(description)

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        if not any(map(self.is_adapted, arrays)):
            return super().matcher(arrays)
        if all(map(self.is_adapted, arrays)):
            return self._adapted.matcher(arrays)
        classes, expected = list(map(type, arrays)), list(map(self.describe, arrays))
        return lambda *given: (
            all(map(operator.is_, map(type, given), classes))
            and list(map(self.describe, given)) == expected
            and len(set(map(id, given))) == len(given)
        )

    # These serve eager functions, which a call with adapted arrays cannot have.

    def shares_memory(self, array: Any, others: Sequence[Any]) -> bool:
        return not self.is_adapted(array) and super().shares_memory(array, tensors_in(others))

    def probe(self, arrays: Sequence[Any]) -> Callable[[], tuple[list[bool], bool]]:
        return (self._adapted if any(map(self.is_adapted, arrays)) else _TORCH).probe(arrays)
