"""Making an optimizer replayable."""

from typing import TypeVar

from graphreplay import frameworks

T = TypeVar("T")


def capturable(optimizer: T) -> T:
    """Make a PyTorch SGD, Adam, AdamW or RMSprop replayable, in place, and return it.

    Its step count and learning rates move to the device, so that a new rate needs no new graph. `group["lr"]` is
    still read and assigned as a float, and `state_dict()` is that of the stock optimizer.
    """
    frameworks.make_capturable(optimizer)
    return optimizer
