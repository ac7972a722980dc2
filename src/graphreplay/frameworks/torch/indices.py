"""Testing an op's indices on the host. On a GPU, one that is out of range stops the device for good."""

import re
from collections.abc import Iterator

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ops import Step

_ALONG_A_DIMENSION = re.compile(r"(gather|scatter(_add|_reduce)?|index_(select|copy|add|reduce|fill))_?")
_BY_A_LIST = re.compile(r"index|index_put_?|_index_put_impl_")


def require_in_range(step: Step) -> None:
    """Raises IndexError, as the op would on the CPU."""
    with private.unobserved(), private.untraced():
        for indices, valid in _indices_of(step):
            if indices.numel() and not (indices.is_floating_point() or indices.is_meta):
                for index in (int(indices.min()), int(indices.max())):
                    if index not in valid:
                        raise IndexError(f"{step.op.name} got the index {index} for a size of {valid.stop}")


def _indices_of(step: Step) -> Iterator[tuple[torch.Tensor, range]]:
    name, args = step.op.name, step.args
    if step.op.is_foreign:
        return
    if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        yield args[1], range(len(args[0]))
    elif name == "take":
        yield args[1], range(-args[0].numel(), args[0].numel())
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        scores, target, _, _, ignored = args
        yield target[target != ignored], range(scores.shape[min(1, scores.dim() - 1)])
    elif _ALONG_A_DIMENSION.fullmatch(name) and args[0].dim():
        size = args[0].shape[args[1]]
        yield args[2], range(-size if name.startswith("index_fill") else 0, size)
    elif _BY_A_LIST.fullmatch(name):
        axis = 0
        for each in args[1]:
            is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
            if each is not None and not is_mask:
                yield each, range(-args[0].shape[axis], args[0].shape[axis])
            axis += each.dim() if is_mask else 1
