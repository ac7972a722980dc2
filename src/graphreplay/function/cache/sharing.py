"""One signature for calls whose arrays differ in nothing that their graph depends on."""

from collections.abc import Mapping
from typing import Any

from graphreplay.function.cache.signature_cache import SignatureCache
from graphreplay.function.values.signature import FlatArgs


def shared_signature(
    caches: Mapping[Any, SignatureCache], key: Any, flat: FlatArgs
) -> tuple[Any, SignatureCache | None]:
    """For a key that has no cache. It stays as it is if the shared signature has a graph for other strides only."""
    loosened = flat.roles.arrays.loosened
    shared = tuple([loosened(each) if isinstance(each[0], tuple) else each for each in key[0]]), *key[1:]
    cache = caches.get(shared)
    for graph in cache.graphs if cache else ():
        if (fits := graph.executable.stride_test) is not None and not fits(flat.arrays):
            return key, None
    return shared, cache
