"""Where a buffer's address stands in the parameters of a graph's nodes."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from graphreplay.ir.spans import Span, SpanIndex, overlap
from graphreplay.passes.footprints import Allocation, Footprint

# The words of a node's parameters, or None for a node that cannot be edited.
WordsOf = Callable[[int], Sequence[int] | None]


class Site(NamedTuple):
    node: int
    word: int
    offset: int  # from the start of the buffer


def sites_in(nodes: Iterable[int], words_of: WordsOf, span: Span) -> list[Site]:
    start, end = span
    return [
        Site(node, index, word - start)
        for node in nodes
        for index, word in enumerate(words_of(node) or ())
        if start <= word < end
    ]


def find_sites(footprints: Sequence[Footprint], words_of: WordsOf, span: Span) -> list[Site] | None:
    """All that must change to move the buffer, or None if some use of it cannot be accounted for."""
    found = []
    for footprint in footprints:
        known = [*footprint.reads, *footprint.writes]
        declared = any(overlap(each, span) for each in known)
        if footprint.understood and not declared:
            continue
        all_words = [words_of(node) for node in footprint.nodes]
        if any(words is None for words in all_words):
            return None
        # A pointer just past the end would have to move too, but may be the start of the next buffer.
        if all(each[0] != span[1] for each in known) and any(span[1] in (words or ()) for words in all_words):
            return None
        sites = sites_in(footprint.nodes, words_of, span)
        if declared and not sites:
            return None
        found += sites
    return found


def first_user(allocations: Sequence[Allocation], span: Span) -> int | None:
    """The footprint from which on a result's block is its alone, so that earlier uses of the memory can stay.

    Blocks that shared its memory within that footprint move with it. None if one of them reaches beyond it.
    That includes its own, of which another library's array may be only the start.
    """
    sharing = [each for each in allocations if overlap(each.span, span)]
    if not sharing or sharing[-1].span != span:
        return None
    first = sharing[-1].first
    for each in sorted(sharing[:-1], key=lambda each: -each.last):
        if each.last < first:
            break
        if each.span[0] < span[0] or each.span[1] > span[1]:
            return None
        first = min(first, each.first)
    return first


class Uses:
    """Finds what concerns one buffer, so that many buffers do not each cost a pass over all footprints."""

    def __init__(self, footprints: Sequence[Footprint], allocations: Sequence[Allocation]) -> None:
        self._footprints, self._allocations = footprints, allocations
        self._declared = SpanIndex((*footprint.reads, *footprint.writes) for footprint in footprints)
        self._not_understood = [index for index, footprint in enumerate(footprints) if not footprint.understood]
        self._blocks = SpanIndex([each.span] for each in allocations)

    def footprints(self, span: Span, first: int) -> list[Footprint]:
        """For `find_sites`: those from `first` on that may use it."""
        indices = sorted({*self._declared.overlapping(span), *self._not_understood})
        return [self._footprints[index] for index in indices if index >= first]

    def allocations(self, span: Span) -> list[Allocation]:
        """For `first_user`."""
        return [self._allocations[index] for index in self._blocks.overlapping(span)]
