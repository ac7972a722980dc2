"""The manual captures that are open on each thread. They end innermost first."""

import threading
from collections.abc import Callable
from typing import Any

from graphreplay.driver import devices
from graphreplay.errors import GraphError
from graphreplay.graph.framework import active_framework


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.devices_to_synchronize: set[int] = set()


_thread = _Thread()


class Scope:
    """Open from its making. `close(keep)` ends the capture; `owner` is None if the capture is someone else's."""

    def __init__(self, owner: Any, close: Callable[[bool], None]) -> None:
        self.owner, self._close = owner, close
        self._abandoned = False
        _thread.scopes.append(self)

    def end(self, keep: bool) -> None:
        scopes = _thread.scopes
        if self not in scopes:
            raise GraphError("A capture must end on the thread that began it.")
        if self is not scopes[-1]:
            # Its streams can be put back only after theirs.
            self._abandoned = True
            if keep:
                raise GraphError("Captures must end innermost first. This one is discarded once the inner ones end.")
            return
        try:
            scopes.pop()._close(keep and not self._abandoned)
        finally:
            while scopes and scopes[-1]._abandoned:
                scopes.pop()._close(False)
            if self.owner is not None:
                _synchronize_if_asked()


def current_capture() -> Any:
    """The `Graph` or `UpdatingGraph` of this thread's outermost capture, or None."""
    return next((scope.owner for scope in _thread.scopes if scope.owner is not None), None)


def innermost_capture() -> Any:
    return _thread.scopes[-1].owner if _thread.scopes else None


def schedule_synchronize(device: int) -> None:
    _thread.devices_to_synchronize.add(device)
    _synchronize_if_asked()


def _synchronize_if_asked() -> None:
    """Waiting for the device would invalidate any capture that is still open."""
    asked = _thread.devices_to_synchronize
    if asked and not _thread.scopes and not active_framework().is_capturing():
        while asked:
            devices.synchronize(asked.pop())
