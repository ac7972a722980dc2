"""Memory shared between graphs."""

from typing import Any


class Pool:
    """Device memory for what graphs allocate while they are captured.

    Graphs given one pool reuse each other's temporaries, so they must not run at the same time.
    The memory goes back to the device when the pool and all its graphs are gone.
    """

    def __init__(self) -> None:
        # Each framework's allocator keeps its own part here, per device.
        self._parts: dict[tuple[str, int], Any] = {}
