"""Settings that are not part of every signature. A graph is guarded by those that its own Python asked for."""

from collections.abc import Callable
from typing import Any

from graphreplay.frameworks.torch import private_settings
from graphreplay.reasons import Reason, reason_here

_BY_FUNCTION = {
    function: name for name, setting in private_settings.ASKED_SETTINGS.items() for function in setting.functions
}


def _value(name: str) -> Any:
    try:
        return private_settings.ASKED_SETTINGS[name].read()
    except RuntimeError:  # PyTorch's two ways to choose a precision were mixed
        return None


class AskedSettings:
    """Made before the call starts."""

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
