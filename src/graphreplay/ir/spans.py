"""Ranges of addresses, and how they overlap."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator

Span = tuple[int, int]  # the first byte, and the one after the last


def overlap(first: Span, second: Span) -> bool:
    return first[0] < second[1] and second[0] < first[1]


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

    def __iter__(self) -> Iterator[Span]:
        return zip(self._starts, self._ends, strict=True)

    def __bool__(self) -> bool:
        return bool(self._starts)

    def around(self, address: int) -> Span | None:
        index = bisect.bisect_right(self._ends, address)
        is_inside = index < len(self._starts) and self._starts[index] <= address
        return (self._starts[index], self._ends[index]) if is_inside else None

    def covers(self, start: int, end: int) -> bool:
        found = self.around(start)
        return found is not None and end <= found[1]

    def touches(self, start: int, end: int) -> bool:
        index = bisect.bisect_right(self._ends, start)
        return index < len(self._starts) and self._starts[index] < end


class SpanIndex:
    """Finds the items that overlap a span, without a look at the others. Each item has any number of spans."""

    def __init__(self, items: Iterable[Iterable[Span]]) -> None:
        self._owners: defaultdict[Span, list[int]] = defaultdict(list)
        for position, spans in enumerate(items):
            for span in spans:
                self._owners[span].append(position)
        # By a power of two above their length, which bounds how far before a span an overlapping one can start.
        self._by_length: defaultdict[int, list[Span]] = defaultdict(list)
        for start, end in sorted(self._owners):
            self._by_length[1 << (end - start).bit_length()].append((start, end))

    def overlapping(self, span: Span) -> list[int]:
        """Their positions, in order."""
        found: set[int] = set()
        for length, spans in self._by_length.items():
            near = spans[bisect.bisect(spans, (span[0] - length,)) : bisect.bisect(spans, (span[1],))]
            found.update(*(self._owners[each] for each in near if overlap(each, span)))
        return sorted(found)
