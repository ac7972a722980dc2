"""Other threads, whose mere presence changes how a call is captured."""

import contextlib
import threading


@contextlib.contextmanager
def threads(count):
    """With a second one, a capture cannot have CUDA reject work on the default stream."""
    stop = threading.Event()
    others = [threading.Thread(target=stop.wait) for _ in range(count - 1)]
    for thread in others:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in others:
            thread.join()


def on_a_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


def let_a_thread_run():
    on_a_thread(int)
