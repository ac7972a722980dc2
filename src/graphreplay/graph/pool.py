"""Memory shared between graphs."""

from collections.abc import Callable
from typing import Any


class Pool:
    """Device memory for what graphs allocate while they are captured.

    Graphs given one pool reuse each other's temporaries, so they must not run at the same time.
    Graphed functions that share one see to that themselves. They share nothing with its manual graphs.
    The memory goes back to the device when the pool and all its graphs are gone.
    """

    def __init__(self) -> None:
        self._per_library: dict[tuple[str, int], Any] = {}

    def _shared(self, key: tuple[str, int], make: Callable[[], Any]) -> Any:
        """What the users of one library's allocator share, by a name and a device. The first of them makes it."""
        return self._per_library.get(key) or self._per_library.setdefault(key, make())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new, empty pool."""
        return Pool, ()
