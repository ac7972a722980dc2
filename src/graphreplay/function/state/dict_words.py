"""The machine words that hold a dict's contents, for Python versions whose dicts have no usable version."""

import ctypes
import sys
from collections.abc import Collection, Iterator
from typing import Any

from graphreplay.backend import Words
from graphreplay.memory_words import READABLE, WORD, word_at

# These layouts are followed through pointers, so they cannot be found by trying samples.
IS_KNOWN = READABLE and (3, 13) <= sys.version_info < (3, 15)
_USED, _KEYS, _VALUES = 2 * WORD, 4 * WORD, 5 * WORD  # in a dict
_SIZES, _FREE, _FILLED, _INDEX = (WORD * number for number in range(1, 5))  # in its keys
_HAS_HASHES = 0  # the kind of keys that are not all strings
# A larger table could be unmapped while it is read.
_MOST_ITEMS = 2048
_EMPTY = -1  # in the index
_SIGNED: dict[int, Any] = {1: ctypes.c_int8, 2: ctypes.c_int16, 4: ctypes.c_int32}


def words_of(holder: dict[Any, Any], only: Collection[str] | None = None) -> Words | None:
    """Of all items, or at least of those with `only` these keys. The caller keeps all keys and those values alive."""
    if not IS_KNOWN or dict.__len__(holder) > _MOST_ITEMS:
        return None
    start, items = id(holder), list(dict.items(holder))
    if not items:
        return [[start + _USED]]
    if values := word_at(start + _VALUES):
        return _of_instance(start, values, [value for _, value in items])
    keys = word_at(start + _KEYS)
    size, index_size, kind = ctypes.string_at(keys + _SIZES, 3)
    # Then no table of another size, at the same address, has the same counts.
    if word_at(keys + _FREE) + word_at(keys + _FILLED) != (2 << size) // 3:
        return None
    step = 3 * WORD if kind == _HAS_HASHES else 2 * WORD
    first = keys + _INDEX + (1 << index_size) + step - 2 * WORD
    entries = [at for at in range(first, first + step * word_at(keys + _FILLED), step) if word_at(at + WORD)]
    if [(word_at(at), word_at(at + WORD)) for at in entries] != [(id(key), id(value)) for key, value in items]:
        return None
    values_at = [at + WORD for at, (key, _) in zip(entries, items, strict=True) if only is None or key in only]
    if only is not None and kind != _HAS_HASHES:
        width = 1 << index_size - size
        slots = {slot: entry for name in only for slot, entry in _probes(keys + _INDEX, size, width, hash(name))}
        entries = [*{slot - slot % WORD for slot in slots}, *(first + step * x for x in slots.values() if x >= 0)]
    return [[start + _USED, start + _KEYS], [keys + _FREE, keys + _FILLED, *entries, *values_at]]


def _probes(index: int, size: int, width: int, hashed: int) -> Iterator[tuple[int, int]]:
    """The slots of the index that a look-up may try: the address of each, and the number of its entry."""
    place = perturbation = hashed % (1 << 8 * WORD)
    entry = None
    while entry != _EMPTY:
        place %= 1 << size
        entry = _SIGNED[width].from_address(index + width * place).value
        yield index + width * place, entry
        perturbation >>= 5
        place = 5 * place + perturbation + 1


def _of_instance(start: int, values: int, expected: list[Any]) -> Words | None:
    """Its keys are shared with its class, and only grow. Its values are followed by a byte for the place of each."""
    capacity, size = ctypes.string_at(values, 2)
    order = values + WORD * (1 + capacity)
    slots = [values + WORD * (1 + place) for place in ctypes.string_at(order, size)]
    if list(map(word_at, slots)) != list(map(id, expected)):
        return None
    return [[start + _USED, start + _VALUES], [*slots, *range(order, order + size, WORD)]]
