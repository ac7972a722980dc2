"""Storages that a graph keeps apart, though in the plain call they may be one. A write must not show that."""

from collections.abc import Container, Iterable

_WRITTEN = (
    "it writes in place to a tensor that went through cond, switch or while_loop, and another name for it lives on"
)
_LEAKED = "it uses a tensor that a body of cond, switch or while_loop made but did not return"


class Aliases:
    """Storages are known by their ids. Methods that check return what is wrong, or None."""

    def __init__(self, fresh: Container[int]) -> None:
        self._fresh = fresh
        self._groups: dict[int, set[int]] = {}
        self._unusable: dict[int, str] = {}
        # For each open body: what it made, and its uses of and writes to anything else.
        self._bodies: list[tuple[set[int], list[tuple[set[int], set[int]]]]] = []

    def note_made(self, storages: Iterable[int]) -> None:
        for storage in storages:
            self._groups.pop(storage, set()).discard(storage)
            self._unusable.pop(storage, None)
            for made, _ in self._bodies:
                made.add(storage)

    def join(self, buffers: list[int], values: list[int], are_returned: bool) -> None:
        """Values that a body made and returned have no name of their own afterwards, nor in its next round."""
        gone = self._bodies[-1][0] - set(buffers) if are_returned else set()
        names = [self._groups.get(value, set()) | {value} for value in values]
        for own in names:
            members = own.union(buffer for buffer, others in zip(buffers, names, strict=True) if own & others) - gone
            group = members.union(*(self._groups.get(each, ()) for each in members)) - gone
            self._groups.update(dict.fromkeys(group, group))

    def check(self, used: set[int], written: set[int]) -> str | None:
        for storage in used & self._unusable.keys():
            return self._unusable[storage]
        for made, log in self._bodies:
            log.append((used - made, written - made))
        for storage in written:
            for other in self._groups.get(storage, set()) - {storage}:
                if other not in self._fresh:
                    return _WRITTEN
                self._unusable[other] = _WRITTEN
        return None

    def is_local(self, storage: int) -> bool:
        return storage in self._bodies[-1][0]

    def enter(self) -> None:
        self._bodies.append((set(), []))

    def leave(self, results: set[int], repeats: bool) -> str | None:
        made, log = self._bodies.pop()
        for used, written in log if repeats else ():
            if problem := self.check(used, written):
                return problem
        self._unusable.update(dict.fromkeys(made - results, _LEAKED))
        return None
