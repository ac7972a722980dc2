"""A node that runs one of its bodies, or repeats its only one, as a value on the device says."""

import contextlib
from collections.abc import Iterator

from graphreplay.driver import conditionals, streams
from graphreplay.driver.api import DriverError
from graphreplay.errors import UnsupportedError


class Conditional:
    """Made while `stream` is captured. The choice is a bool or an int32, and the counter an int64 that ends a loop."""

    def __init__(self, device: int, stream: int, branches: int | None, choice: int, width: int, counter: int) -> None:
        self._kind = "WHILE" if branches is None else "IF" if width == 1 else "SWITCH"
        if cause := conditionals.unsupported_cause(self._kind, device):
            raise UnsupportedError(cause)
        self._device, self._counter = device, counter
        self._handle = conditionals.create_handle(stream)
        conditionals.steer(device, stream, self._handle, choice, width, counter)
        self._bodies = conditionals.add_node(stream, self._handle, self._kind, branches or 1)
        if self._kind == "IF":
            self._bodies.reverse()

    @contextlib.contextmanager
    def body(self, index: int, stream: int) -> Iterator[None]:
        """Captures another stream into the body for that choice."""
        streams.begin_capture_into(stream, self._bodies[index])
        try:
            # The warm-up may never have come this way, so libraries may have yet to set themselves up.
            with streams.relaxed():
                yield
        except BaseException:
            with contextlib.suppress(DriverError):
                streams.end_capture(stream)
            raise
        streams.end_capture(stream)

    def again(self, stream: int, flag: int) -> None:
        conditionals.steer(self._device, stream, self._handle, flag, 1, self._counter)
