"""All of one function's signatures and graphs, kept within their limits."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from graphreplay.frameworks import takes_weak_references
from graphreplay.function.cache.entries import CacheEntry, Variant
from graphreplay.function.cache.signature_cache import SignatureCache, lost_objects
from graphreplay.function.cache.variables import VariableArguments
from graphreplay.function.state.unreachable import unreachable
from graphreplay.function.state.watches import Placement
from graphreplay.function.values.signature import ARRAY, FlatArgs, Roles, family_of, owner_of

# Each holds on to arrays that the user has since replaced, and may never bring back.
_GRAPHS_OF_REPLACED_ARRAYS = 3
_MANY_SIGNATURES = 64


def put_within(most: int, table: dict[Any, Any], key: Hashable, value: Any) -> None:
    """A table that already has the `most` entries loses its oldest."""
    if key not in table and len(table) >= most:
        del table[next(iter(table))]
    table[key] = value


class SignatureTable:
    def __init__(self, max_graphs: int, instance: Callable[[], Any], has_variables: bool) -> None:
        """`instance` gives the object whose method the function is, or None."""
        self._max_graphs, self._instance = max_graphs, instance
        self._has_variables, self.arguments = has_variables, VariableArguments(has_variables)
        self._max_signatures = max(256, 4 * max_graphs)
        self.caches: dict[Hashable, SignatureCache] = {}
        self._calls: dict[Hashable, int] = {}
        self._outdated_in_use = 0
        self._volatile: set[Any] = set()
        self._watchers: dict[Hashable, list[Any]] = {}

    def count_call(self, key: Hashable, flat: FlatArgs) -> int:
        """How many calls of this signature have missed a graph, this one included."""
        count = self._calls.get(key, 0) + 1
        if count == 1:
            if len(self._calls) >= self._max_signatures:
                self._forget_oldest()
            if flat.states:
                self._forget_with(key, flat.states)
        self._calls[key] = count
        return count

    def cache(self, key: Hashable, roles: Roles) -> SignatureCache:
        known = self.caches.get(key)
        return known or self.caches.setdefault(
            key, SignatureCache(roles, family_of(key), self._instance, self._has_variables, self._volatile)
        )

    def graphs(self) -> list[tuple[SignatureCache, CacheEntry]]:
        return [(cache, graph) for cache in list(self.caches.values()) for graph in cache.graphs]

    def holdings(self) -> dict[int, int]:
        """Bytes, by keys that graphs share if they share the memory."""
        return {key: size for _, graph in self.graphs() for key, size in graph.holdings().items()}

    def make_room(self, cache: SignatureCache, roles: Roles) -> None:
        outdated = [graph for graph in cache.graphs if _misses_arrays(graph, roles)]
        outdated.sort(key=lambda graph: -graph.count.last_used)
        for graph in outdated[_GRAPHS_OF_REPLACED_ARRAYS:]:
            cache.drop(graph)
        graphs = sorted(self.graphs(), key=lambda pair: -pair[1].count.last_used)
        for owner, graph in graphs[self._max_graphs - 1 :]:
            owner.drop(graph)

    def drop_unreachable(self, cache: SignatureCache) -> None:
        """Drop the graphs and warm-up records of objects that the program has let go, such as replaced models.

        Those of objects that it still has are kept, since it may be alternating between them.
        """
        newest = next((each.latest for each in (cache, *reversed(list(self.caches.values()))) if each.latest), None)
        if newest is None:
            return
        others = [
            (owner, variant)
            for owner in list(self.caches.values())
            for variant in (*owner.graphs, *owner.warmups)
            if not variant.identities <= newest.identities
        ]
        # The search takes as long as their state is large, so it waits until their number has doubled.
        self._outdated_in_use = min(self._outdated_in_use, len(others))
        if len(others) < 2 * self._outdated_in_use + 2:
            return
        needs = [_needs_back(variant) for _, variant in others]
        gone = unreachable(set().union(*needs))
        self._outdated_in_use = sum(gone.isdisjoint(needed) for needed in needs)
        for (owner, variant), needed in zip(others, needs, strict=True):
            if not gone.isdisjoint(needed):
                owner.forget(variant)

    def is_crowded(self) -> bool:
        """Whether it has met more signatures than it can keep graphs for."""
        return len(self._calls) > max(self._max_graphs, _MANY_SIGNATURES)

    def is_full(self) -> bool:
        return len(self.graphs()) >= self._max_graphs

    def forget(self, key: Hashable) -> None:
        for table in (self._calls, self._watchers, self.caches):
            table.pop(key, None)

    def _forget_oldest(self) -> None:
        for key in list(self._calls)[: self._max_signatures // 2]:
            if key not in self.caches or not self.caches[key].graphs:
                self.forget(key)

    def _forget_with(self, key: Hashable, states: list[Any]) -> None:
        """A signature that names an object ends with it, and so do its graphs."""
        table = weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := table()) is not None:
                alive.forget(key)

        owners = map(owner_of, states)
        self._watchers[key] = [weakref.ref(owner, forget) for owner in owners if takes_weak_references(type(owner))]


def _needs_back(variant: Variant) -> set[int]:
    """The ids of objects that are not in its state now, or are arguments, and without which it never fits again."""
    needed = {id(state) for state in variant.states if state is not None}
    return needed.union(*map(lost_objects, variant.guards.changes()))


def _misses_arrays(graph: CacheEntry, roles: Roles) -> bool:
    return any(
        isinstance(change.watch, Placement) or roles.of(change.old) is ARRAY for change in graph.guards.changes()
    )
