"""Uses of a value that no capture can follow, for tests that need a call to fall back.

The reason points at the line that makes the text, so a test of that line writes `float(str(...))` itself.
"""


def through_text(number):
    """The same value, as a float. One that keeps changing gives "changing_state" or "changing_signature"."""
    return float(str(number))


def refused_read(tensor):
    """Its largest element. This gives "host_read"."""
    return through_text(tensor.max().item())
