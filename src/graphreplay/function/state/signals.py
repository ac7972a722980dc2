"""Taking over the Python handlers of signals for a while. They run on the main thread, between any two bytecodes."""

import contextlib
import ctypes
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

Delivery = Callable[[], object]

_NUMBERS = tuple(map(int, signal.valid_signals()))
_SIGACTION_BYTES = 512  # more than the struct has on any system
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0


class _Diversion:
    """Code that saved this as the handler may put it back after the block. It then only calls the real one."""

    def __init__(self, handler: Callable[..., object], receive: Callable[[Delivery], object]) -> None:
        self.handler = handler
        self.receive: Callable[[Delivery], object] | None = receive

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.receive is None:
            self.handler(number, frame)
        else:
            self.receive(functools.partial(self.handler, number, frame))


@contextlib.contextmanager
def diverted(receive: Callable[[Delivery], object]) -> Iterator[None]:
    """In the block, `receive` gets each handler's call to make."""
    with contextlib.ExitStack() as exits:
        # On autograd's thread, `current_thread` would register a thread that the program then sees.
        for number in _NUMBERS if threading.get_ident() == threading.main_thread().ident else ():
            handler = signal.getsignal(number)
            # The default for Ctrl-C only raises, which undoes a capture like any other error.
            if callable(handler) and handler is not signal.default_int_handler:
                diversion = _Diversion(handler, receive)
                exits.callback(_restore, number, diversion)
                _set_handler(number, diversion)
        yield


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Handlers run after the block, as they do after a long call into C."""
    waiting: list[Delivery] = []
    with contextlib.ExitStack() as deliveries:
        try:
            with diverted(waiting.append):
                yield
        finally:
            while waiting:
                deliveries.callback(waiting.pop())


def _restore(number: int, diversion: _Diversion) -> None:
    diversion.receive = None
    current: object = signal.getsignal(number)
    if current is diversion:
        _set_handler(number, diversion.handler)


def _set_handler(number: int, handler: Callable[..., object]) -> None:
    """`signal.signal` alone would also reset the flags, and drop a native handler in front, such as faulthandler's."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, action)
    signal.signal(number, handler)
    _sigaction(number, action, None)
