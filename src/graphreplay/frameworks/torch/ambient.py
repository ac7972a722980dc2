"""PyTorch's global and per-thread settings: those in every signature, and those that a call's own Python asks for."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from graphreplay.frameworks.torch import private, private_autograd, private_settings
from graphreplay.reasons import Reason, reason_here, refuse


def _per_device(device_type: str, *functions: Any) -> Any:
    return tuple(functools.partial(function, device_type) for function in functions)


class Ambient:
    """The settings that decide what a PyTorch call does."""

    def __init__(self, device_type: str) -> None:
        # A setting without a writer can only be entered and left by a `with` block.
        settings: dict[str, tuple[Any, Any]] = {
            "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
            "inference mode": (torch.is_inference_mode_enabled, None),
            "autocast": _per_device(device_type, torch.is_autocast_enabled, torch.set_autocast_enabled),
            "autocast dtype": _per_device(device_type, torch.get_autocast_dtype, torch.set_autocast_dtype),
            "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
            "default device": (private.function_modes, _write_default_device),
            "dispatch modes": (private.dispatch_mode_count, None),
            "function transforms": (private.in_function_transform, None),
            "JIT tracing": (private.is_jit_tracing, None),
            "forward AD level": (private.forward_ad_level, None),
            "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
            "saved-tensor hooks": (private_autograd.saved_tensor_hooks_kind, None),
            **private_settings.KERNEL_SETTINGS,
        }
        # PyTorch changes this itself, once, in a process's first attention op. Undoing that would last for good.
        settings["attention priority"] = settings["attention priority"][0], None
        if device_type == "cuda" and torch.cuda.device_count() > 1:
            settings |= {"current device": (private.current_device, torch.cuda.set_device)}
        settings |= (
            private_settings.CUDA_KERNEL_SETTINGS if device_type == "cuda" else private_settings.CPU_KERNEL_SETTINGS
        )
        self.names = tuple(settings)
        self._writers = [write for _, write in settings.values()]
        self._readers = [read for read, _ in settings.values()]
        self._priority = self.names.index("attention priority")

    def read(self) -> tuple[Hashable, ...]:
        values = list(map(operator.call, self._readers))
        values[self._priority] = tuple(values[self._priority])
        return tuple(values)

    def matcher(self, unused: frozenset[str] = frozenset()) -> Callable[[], bool]:
        """A quicker test than `read` that the settings, but for the unused ones, are as they are now."""
        quicker = private_settings.QUICKER_READERS | {"saved-tensor hooks": private_autograd.saved_tensor_hooks}
        if not private.function_mode_count():
            quicker["default device"] = private.function_mode_count
        readers = [
            quicker.get(name, read)
            for name, read in zip(self.names, self._readers, strict=True)
            if name not in private_settings.IN_GLOBAL_STATE and name not in unused
        ]
        readers.append(private_settings.global_state_matcher())
        call = operator.call
        expected = list(map(call, readers))
        return lambda: [*map(call, readers)] == expected

    def restore(self, settings: tuple[Hashable, ...]) -> None:
        for write, old, new in zip(self._writers, settings, self.read(), strict=True):
            if old != new and write is not None:
                write(old)

    def switcher(self, start: tuple[Hashable, ...]) -> Callable[[], contextlib.AbstractContextManager[None]] | None:
        """A context that goes from those settings to the present ones, or None if they are the same."""
        now = self.read()
        changes: dict[str, Any] = {
            name: each for name, *each in zip(self.names, self._writers, start, now, strict=True)
        }
        # Hooks of ours may be in place, and no history is built through an eager call anyway.
        changes = {name: each for name, each in changes.items() if each[1] != each[2] and name != "saved-tensor hooks"}
        inference = changes.pop("inference mode", None)
        for name, (write, _, _) in changes.items():
            if write is None or name in ("default device", "current device"):
                raise refuse("ambient", f"it calls an eager function while the setting '{name}' is changed")

        @contextlib.contextmanager
        def switched() -> Iterator[None]:
            with torch.inference_mode(inference[2]) if inference else contextlib.nullcontext():
                try:
                    for write, _, new in changes.values():
                        write(new)
                    yield
                finally:
                    for write, old, _ in changes.values():
                        write(old)
                    if "autocast" in changes:
                        torch.clear_autocast_cache()

        return switched if changes or inference else None


@contextlib.contextmanager
def without_cached_casts() -> Iterator[None]:
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _write_default_device(modes: tuple[str, ...]) -> None:
    torch.set_default_device(modes[0] if modes else None)


def obstacle() -> Reason | None:
    if private.in_function_transform() or private.forward_ad_level() >= 0:
        return reason_here("ambient", "it is called under a torch.func transform or forward-mode AD")
    if private.is_jit_tracing():
        return reason_here("ambient", "it is being traced by torch.jit")
    if private.dispatch_mode_count() or "other" in private.function_modes():
        return reason_here("ambient", "it is called under a PyTorch mode that expects to see every op")
    return None


_BY_FUNCTION = {
    function: name for name, setting in private_settings.ASKED_SETTINGS.items() for function in setting.functions
}


def _value(name: str) -> Any:
    try:
        return private_settings.ASKED_SETTINGS[name].read()
    except RuntimeError:  # PyTorch's two ways to choose a precision were mixed
        return None


class AskedSettings:
    """Settings that are in no signature, and guard only a graph whose Python asked for them. Made before the call."""

    def __init__(self) -> None:
        self._at_start = {name: _value(name) for name in private_settings.ASKED_SETTINGS}
        self._asked: set[str] = set()

    def note(self, function: str) -> None:
        """The call is about to use the C function of this name."""
        if function in _BY_FUNCTION:
            self._asked.add(_BY_FUNCTION[function])

    def left_changed(self) -> list[str]:
        return sorted(name for name in self._asked if _value(name) != self._at_start[name])

    def objection(self) -> Reason | None:
        changed = self.left_changed()
        return reason_here("ambient", f"it leaves the setting '{changed[0]}' changed") if changed else None

    def restore(self) -> None:
        for name in self.left_changed():
            private_settings.ASKED_SETTINGS[name].write(self._at_start[name])

    def conditions(self) -> dict[str, Callable[[], bool]]:
        def condition(name: str, expected: Any) -> Callable[[], bool]:
            return lambda: bool(_value(name) == expected)

        return {f"the setting '{name}' changed": condition(name, self._at_start[name]) for name in self._asked}


class _Thread(threading.local):
    recording = False  # whether it is capturing a graphed call


this_thread = _Thread()


def is_recording() -> bool:
    return this_thread.recording
