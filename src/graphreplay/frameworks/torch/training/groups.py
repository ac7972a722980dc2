"""A parameter group whose learning rate and momentum are on the device."""

import math
import numbers
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from graphreplay.frameworks.torch import private, private_training
from graphreplay.frameworks.torch.ambient import is_recording
from graphreplay.frameworks.torch.training.updates import UPDATES
from graphreplay.reasons import refuse
from graphreplay.runtime.hints import NeedsWarmup
from graphreplay.runtime.host.recorder import HostRecorder, origin_here, this_thread
from graphreplay.runtime.host.stand_ins import stand_in_for

STEPPING_MODULES = {cls.step.__module__ for cls in UPDATES}


class _Number:
    """A device tensor, and its value as the float that was assigned. Guards do not look inside."""

    def __init__(self, tensor: torch.Tensor, is_users: bool) -> None:
        self.tensor, self.is_users = tensor, is_users
        self._known: tuple[int, float] | None = None
        self._in_capture: weakref.WeakKeyDictionary[HostRecorder, Any] = weakref.WeakKeyDictionary()  # what each wrote

    def write(self, value: Any) -> None:
        host, is_tensor = this_thread.recorder, isinstance(value, torch.Tensor)
        with torch.no_grad():
            if is_tensor:
                self.tensor.copy_(value.reshape(self.tensor.shape))
            elif is_recording() or self._known != (private.version_of(self.tensor), value):
                self.tensor.fill_(value)
        if host is not None:
            self._in_capture[host] = None if is_tensor else host.position_of(value)
            host.calls += [] if is_tensor else [(host.constant(self._note), value)]
        elif not is_tensor:
            self._note(value)

    def _note(self, value: float) -> None:
        self._known = private.version_of(self.tensor), value

    def _value(self) -> float:
        version, value = self._known or (None, math.nan)
        if version != private.version_of(self.tensor):
            with private.untraced():
                found = self.tensor.item()
                # A capture counts a write that it does not make.
                is_as_known = found == torch.tensor(value, dtype=self.tensor.dtype, device="cpu").item()
            self._note(value := value if is_as_known else found)
        return value

    def read(self) -> Any:
        if self.is_users:
            return self.tensor
        if (host := this_thread.recorder) is None:
            return self._value()
        if not host.is_on or (position := self._in_capture.get(host, -1)) is None:
            raise refuse("host_read", "it reads an optimizer's rate or momentum, which a replay would freeze")
        if position < 0:
            example = self._known[1] if self._known else 0.0
            position = host.leaf(self._value, None, example, origin_here("host_read", "param_groups"))
            host.expect_type(position)
        return stand_in_for(host, position)


class _Flag:
    """Guards do not look inside. They may first reach a group in the middle of a step, and would see a change."""

    is_set = False


def _new_number(value: float, dtype: torch.dtype, device: torch.device) -> _Number:
    with torch.inference_mode(False):
        number = _Number(torch.empty((), dtype=dtype, device=device), is_users=False)
    number.write(value)
    return number


class ParameterGroup(dict[str, Any]):
    """It holds the rate and the momentum as tensors, which only the step gets. All others read and write floats.

    Schedulers therefore compute on the host, in double precision, exactly as they do for a stock optimizer.

    While the momentum (or first beta) is on the device, the dict's own entry is right only about whether it is zero.
    So guards see no change in it unless the step would do other work.
    """

    __slots__ = (
        *("_momentum", "_momentum_key", "_original", "_original_items", "_rate"),
        *("in_step", "is_adopted", "momentum", "stock_flags"),
    )

    def __init__(self, group: dict[str, Any], stock_flags: dict[str, Any]) -> None:
        super().__init__(group)
        # Whoever still holds that dict may assign to it. Guards notice, and the next use of that entry catches up.
        self._original, self._original_items = group, dict(group)
        self.stock_flags, rate, device = stock_flags, group["lr"], device_of(group)
        if isinstance(rate, torch.Tensor) and rate.device == device and rate.dtype is torch.float32:
            self._rate = _Number(rate, is_users=True)
        else:
            self._rate = _new_number(float(rate), torch.float32, device)
        super().__setitem__("lr", self._rate.tensor)
        self.is_adopted, self.in_step = False, _Flag()
        self._momentum_key: str | None = None
        self._momentum: _Number | None = None
        self.momentum: torch.Tensor | None = None  # its tensor, where guards can find it
        if device.type == "cpu" and group.get("capturable") and "centered" in group:
            # An RMSprop from an older pickle has none of our hooks, and takes PyTorch's capturable step.
            private_training.allow_capturable_on_cpu(sys.modules[torch.optim.RMSprop.step.__module__])

    def adopt(self, momentum_key: str | None, is_fused: bool) -> None:
        """Fused kernels take the momentum as a float, so for them it stays on the host until it changes."""
        if not self.is_beside_parameters():
            self._keep_rate(self._rate.read())
            if self._momentum is not None:
                self._keep_momentum(self._momentum.read())
        if self.is_adopted:
            return
        self.is_adopted, self._momentum_key = True, momentum_key
        if momentum_key and not is_fused:
            self._write_momentum(momentum_key, self[momentum_key], must_move=True)

    def is_beside_parameters(self) -> bool:
        """They may have been moved since, or put into a group that was empty."""
        return self._rate.tensor.device == device_of(self)

    def _keep_rate(self, value: float) -> None:
        self._rate = _new_number(value, torch.float32, device_of(self))
        super().__setitem__("lr", self._rate.tensor)

    def _keep_momentum(self, value: float) -> None:
        self._momentum = _new_number(value, torch.float64, device_of(self))
        self.momentum = self._momentum.tensor

    def catch_up(self) -> None:
        for key, value in self._original.items():
            if self._original_items.get(key) is not value:
                self._catch_up_on(key)

    def _catch_up_on(self, key: str) -> None:
        if key in self._original and self._original_items.get(key) is not (value := self._original[key]):
            self._original_items[key] = value
            self._write(key, value)

    def options(self) -> dict[str, Any]:
        """The dict's own entries."""
        return dict(super().items())

    def rate_and_momentum(self, key: str | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The key is the stepping optimizer's, which may have been given the groups of another kind of optimizer."""
        rate, momentum = self._rate.tensor.double().reshape(()), self.momentum if key == self._momentum_key else None
        if momentum is None and key:
            momentum = torch.as_tensor(_first(self[key]), dtype=rate.dtype).to(rate.device).reshape(())
        return rate, momentum

    def _write_rate(self, value: Any) -> None:
        if value is self._rate.tensor:
            return
        if self._rate.is_users:
            # An assignment lets go of the user's tensor, which other groups may share.
            if is_recording():
                raise NeedsWarmup
            self._keep_rate(0.0)
        self._rate.write(value.item() if isinstance(value, np.ndarray) else value)

    def _write_momentum(self, key: str, entry: Any, must_move: bool = False) -> None:
        old, value = super().__getitem__(key), _first(entry)
        if not all(isinstance(each, numbers.Real) for each in (*_parts(old), *_parts(entry))):
            self._momentum = self.momentum = None  # A tensor stays the user's.
        elif self._momentum is not None:
            self._momentum.write(value)
        elif (must_move or value != _first(old)) and not is_recording():
            self._keep_momentum(value)
        if self._momentum is None or bool(value) != bool(_first(old)) or _parts(entry)[1:] != _parts(old)[1:]:
            super().__setitem__(key, entry)

    def __getitem__(self, key: str) -> Any:
        if self._original.get(key) is not self._original_items.get(key):
            self._catch_up_on(key)
        entry: Any = dict.__getitem__(self, key)
        if key == "lr" and not is_stock_step(sys._getframe(1)):
            return self._rate.read()
        if key != self._momentum_key or self._momentum is None:
            return entry
        # PyTorch's step is left no tensors to update. That of another optimizer which shares this group is not.
        if self.in_step.is_set and is_stock_step(sys._getframe(1)):
            return entry
        value = self._momentum.read()
        return (value, *_parts(entry)[1:]) if key == "betas" else value

    def __setitem__(self, key: str, value: Any) -> None:
        self._catch_up_on(key)  # or an earlier assignment to the old dict would win
        self._write(key, value)

    def _write(self, key: str, value: Any) -> None:
        if key == "lr":
            self._write_rate(value)
        elif key == self._momentum_key:
            self._write_momentum(key, value)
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
    return parameters[0].device if (parameters := group["params"]) else torch.device("cpu")


def momentum_key_of(optimizer: Any) -> str | None:
    return next((name for name in ("betas", "momentum") if name in optimizer.defaults), None)


def is_stock_step(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in STEPPING_MODULES


def _parts(entry: Any) -> tuple[Any, ...]:
    """The betas, or the momentum alone."""
    return tuple(entry) if isinstance(entry, Iterable) and not isinstance(entry, torch.Tensor) else (entry,)


def _first(entry: Any) -> Any:
    return _parts(entry)[0]
