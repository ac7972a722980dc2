"""Memory shared between graphs."""

from typing import Any


class Pool:
    """Device memory for what graphs allocate while they are captured.

    Graphs given one pool reuse each other's temporaries, so they must not run at the same time.
    Graphed functions that share one see to that themselves. They share nothing with its manual graphs.
    The memory goes back to the device when the pool and all its graphs are gone.
    """

    def __init__(self) -> None:
        # Each framework's allocator keeps its own part here, per device.
        self._per_library: dict[tuple[str, int], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new, empty pool."""
        return Pool, ()
