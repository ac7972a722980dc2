"""Who decides, on each thread, how calls of modules run. It imports no framework."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol


class Router(Protocol):
    def route(self, module: Any) -> Callable[..., Any] | None:
        """What to call in the module's place, or None to call the module."""

    def close(self) -> None:
        """The call that it served has ended."""


class ModuleCalls(Protocol):
    """While one of these lives, a framework's modules ask their thread's router when they are called."""

    def call_of(self, module: Any) -> Callable[..., Any] | None:
        """The module's own call, with its hooks. None if a graph must not or need not stand for it here."""

    def names(self, modules: Iterable[Any]) -> dict[int, str]:
        """By id, for these and all inside them. Each is named after the first that holds it."""


class _Thread(threading.local):
    router: Router | None = None


current = _Thread()
