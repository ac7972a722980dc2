"""Whether this thread is capturing a graphed call."""

import threading


class _Thread(threading.local):
    recording = False


this_thread = _Thread()


def is_recording() -> bool:
    return this_thread.recording
