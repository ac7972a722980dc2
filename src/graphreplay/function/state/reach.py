"""Which attributes the code that has run can read. It only grows, and wakes whatever was waiting for that."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from typing import Any

Action = Callable[[], object]


class Reach:
    def __init__(self) -> None:
        self.names: set[str] = set()
        # The names that are more than a method being called: `x.size(0)` reads nobody's counter `size`.
        self.values: set[str] = set()
        self.opened: set[int] = set()  # objects, by id, that code reflects on
        self.all_open = False
        self._by_name: defaultdict[str, list[Action]] = defaultdict(list)
        self._by_value: defaultdict[str, list[Action]] = defaultdict(list)
        self._by_owner: defaultdict[int, list[Action]] = defaultdict(list)

    def covers(self, owner: int, name: Any, value: Any) -> bool:
        if self.all_open or owner in self.opened or not isinstance(name, str) or name in self.values:
            return True
        # Python calls special methods without anyone naming them.
        return (name in self.names or name.startswith("__")) and _can_be_called(value)

    def when_covered(self, owner: int, name: Any, value: Any, action: Action) -> None:
        """Run the action now or later, perhaps more than once."""
        if self.covers(owner, name, value):
            action()
        else:
            (self._by_name if _can_be_called(value) else self._by_value)[name].append(action)
            self._by_owner[owner].append(action)

    def when_called(self, name: str, action: Action) -> None:
        """Run the action once code has this name, for a method or for a value."""
        if name in self.names:
            action()
        else:
            self._by_name[name].append(action)

    def when_named(self, name: str, action: Action) -> None:
        if name in self.values:
            action()
        else:
            self._by_value[name].append(action)

    def add_names(self, names: Iterable[str], only_called: Set[str] = frozenset()) -> set[str]:
        """Returns those that are new."""
        names = set(names)
        new, new_values = names - self.names, names - only_called - self.values
        self.names |= new
        self.values |= new_values
        for waiting, found in ((self._by_name, new), (self._by_value, new_values)):
            for name in found.intersection(waiting):
                for action in waiting.pop(name, ()):
                    action()
        return new

    def open(self, owner: int) -> None:
        self.opened.add(owner)
        for action in self._by_owner.pop(owner, ()):
            action()

    def open_all(self) -> None:
        self.all_open = True
        for owner in list(self._by_owner):
            self.open(owner)

    def forget_waiting(self) -> None:
        for waiting in (self._by_name, self._by_value, self._by_owner):
            waiting.clear()


def _can_be_called(value: Any) -> bool:
    return callable(value) or any("__get__" in vars(base) for base in type(value).__mro__)
