"""The bytes that a tensor covers, and how several tensors overlap."""

import bisect
from collections.abc import Iterable, Sequence

import torch

Span = tuple[int, int]


def span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to its last, gaps included."""
    if 0 in tensor.shape:
        return 0
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.itemsize


def collapsed(tensor: torch.Tensor) -> torch.Tensor:
    """A view without the repeats of an expanded tensor, which cannot be written to."""
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.detach().as_strided(shape, tensor.stride())


def has_gaps(tensor: torch.Tensor) -> bool:
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride > covered:
            return 0 not in tensor.shape
        covered += (size - 1) * stride
    return False


def overlap_groups(spans: dict[int, Span]) -> list[list[int]]:
    """The keys of the spans, gathered where they overlap. Each group starts with its lowest span."""
    groups: list[list[int]] = []
    reach = 0
    for key, (start, end) in sorted(spans.items(), key=lambda item: item[1][0]):
        if not groups or start >= reach:
            groups.append([])
        groups[-1].append(key)
        reach = max(reach, end)
    return groups


def overlaps(spans: dict[int, Span]) -> dict[int, tuple[int, int]]:
    """For each span that overlaps an earlier one: the first of its group, and the distance from there."""
    return {key: (group[0], spans[key][0] - spans[group[0]][0]) for group in overlap_groups(spans) for key in group[1:]}


class Region:
    """A set of addresses."""

    def __init__(self, spans: Iterable[Span]) -> None:
        numbered = dict(enumerate(span for span in spans if span[0] < span[1]))
        groups = overlap_groups(numbered)
        self._starts = [numbered[group[0]][0] for group in groups]
        self._ends = [max(numbered[key][1] for key in group) for group in groups]

    @classmethod
    def of_storages(cls, storages: Sequence[torch.UntypedStorage]) -> "Region":
        return cls((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages)

    def __bool__(self) -> bool:
        return bool(self._starts)

    def touches(self, start: int, end: int) -> bool:
        index = bisect.bisect_right(self._ends, start)
        return index < len(self._starts) and self._starts[index] < end
