"""A parameter group whose learning rate is on the device."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ambient import is_recording

_STEPPING_MODULES = {"torch.optim.sgd", "torch.optim.adam", "torch.optim.rmsprop"}


class _Rate:
    """A device tensor, and its value as the float that was assigned. Guards do not look inside."""

    def __init__(self, tensor: torch.Tensor, is_users: bool) -> None:
        self.tensor, self.is_users = tensor, is_users
        self._known: tuple[int, float] | None = None

    def write(self, value: Any) -> None:
        with torch.no_grad():
            if isinstance(value, torch.Tensor):
                self.tensor.copy_(value.reshape(self.tensor.shape))
            elif is_recording() or self._known != (private.version_of(self.tensor), value):
                self.tensor.fill_(value)
                self._known = private.version_of(self.tensor), value

    def read(self) -> Any:
        if self.is_users:
            return self.tensor
        # A capture must not bake the float in, and refuses this read instead.
        if is_recording() or self._known is None or self._known[0] != private.version_of(self.tensor):
            return self.tensor.item()
        return self._known[1]


class ParameterGroup(dict[str, Any]):
    """It holds the rate as a tensor, which only the optimizer's own step gets. All others read and write floats.

    Schedulers therefore compute on the host, in double precision, exactly as they do for a stock optimizer.
    """

    __slots__ = ("_original", "_original_items", "_rate", "stock_flags")

    def __init__(self, group: dict[str, Any], stock_flags: dict[str, Any]) -> None:
        super().__init__(group)
        # Whoever still holds that dict may assign to it. Guards notice, and the eager step that follows catches up.
        self._original, self._original_items = group, dict(group)
        self.stock_flags, rate = stock_flags, group["lr"]
        if isinstance(rate, torch.Tensor) and rate.device == device_of(group) and rate.dtype is torch.float32:
            self._rate = _Rate(rate, is_users=True)
        else:
            with torch.inference_mode(False):
                self._rate = _Rate(torch.empty((), dtype=torch.float32, device=device_of(group)), is_users=False)
            self._rate.write(float(rate))
        super().__setitem__("lr", self._rate.tensor)

    def catch_up(self) -> None:
        for key, value in self._original.items():
            if self._original_items.get(key) is not value:
                self[key] = self._original_items[key] = value

    def __getitem__(self, key: str) -> Any:
        if key == "lr" and sys._getframe(1).f_globals.get("__name__") not in _STEPPING_MODULES:
            return self._rate.read()
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self._rate.write(value)
        else:
            super().__setitem__(key, value)

    def __iter__(self) -> Iterator[str]:
        # Having this makes `dict(group)` and `{**group}` ask for each item.
        return super().__iter__()

    def copy(self) -> dict[str, Any]:
        return {key: self[key] for key in self}

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else super().setdefault(key, default)

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def update(self, *others: Any, **entries: Any) -> None:
        for key, value in dict(*others, **entries).items():
            self[key] = value

    def __ior__(self, other: Any) -> "ParameterGroup":  # type: ignore[override,misc]
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return ParameterGroup, (self.copy(), self.stock_flags)


def device_of(group: dict[str, Any]) -> torch.device:
    return group["params"][0].device if group["params"] else torch.device("cpu")
