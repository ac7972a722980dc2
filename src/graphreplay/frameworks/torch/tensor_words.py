"""Where PyTorch keeps a tensor's address, shape and flags, found by looking at samples."""

import ctypes
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from graphreplay.backend import Words
from graphreplay.frameworks.torch import private
from graphreplay.memory_words import READABLE, WORD, changed_offsets, gatherer, offset_of, word_at

_TENSOR_BYTES, _STORAGE_BYTES, _AUTOGRAD_BYTES = 176, 64, 208
_INLINE_DIMENSIONS = 5


@dataclass(frozen=True)
class _Offsets:
    tensor: int  # in the Python object
    storage: int
    rank: int
    sizes: int
    strides: int
    offset: int
    dtype: int
    autograd: int
    data: int  # in the storage
    requires_grad: int  # in the autograd record
    grad_fn: int


def _first_change(address: int, size: int, change: Callable[[], object]) -> int | None:
    return next(iter(changed_offsets(address, 2 * WORD, size, change)), None)


@functools.cache
def offsets() -> _Offsets | None:
    """None unless every field is found."""
    if not READABLE:
        return None
    with torch.inference_mode(False), private.untraced():
        floats = torch.zeros(9000, dtype=torch.float32, device="cpu")
        sample, integers = (
            each.as_strided((7, 11, 13), (701, 53, 2), 29).data for each in (floats, floats.view(torch.int32))
        )
        address, storage = private.tensor_address(sample), private.storage_id(sample)
        found = [offset_of(address, id(sample), 2 * WORD, 4 * WORD)]
        found += [offset_of(value, address, 2 * WORD, _TENSOR_BYTES) for value in (storage, 3, 7, 701, 29)]
        found.append(
            _first_change(private.tensor_address(integers), _TENSOR_BYTES, lambda: setattr(integers, "data", sample))
        )
        autograd = _first_change(address, _TENSOR_BYTES, sample.requires_grad_)
        if autograd is None:
            return None
        record, trained = word_at(address + autograd), torch.ones((), device="cpu", requires_grad=True)
        found += [
            autograd,
            next((at for at in range(0, _STORAGE_BYTES, WORD) if word_at(storage + at) == floats.data_ptr()), None),
            _first_change(record, _AUTOGRAD_BYTES, lambda: sample.requires_grad_(False)),
            _first_change(record, _AUTOGRAD_BYTES, lambda: sample.add_(trained)),
        ]
    known = [offset for offset in found if offset is not None]
    return _Offsets(*known) if len(known) == len(found) else None


def words_of(tensor: torch.Tensor) -> Words | None:
    """The caller keeps the tensor and its storage alive."""
    at = offsets()
    if at is None or tensor.dim() > _INLINE_DIMENSIONS or not tensor.is_leaf:
        return None
    address, dimensions = private.tensor_address(tensor), range(0, WORD * tensor.dim(), WORD)
    fields = [at.storage, at.rank, at.offset, at.dtype, at.autograd]
    fields += [first + step for first in (at.sizes, at.strides) for step in dimensions]
    stages = [[id(tensor) + at.tensor, private.storage_id(tensor) + at.data], [address + field for field in fields]]
    if record := word_at(address + at.autograd):
        stages.append([record + at.requires_grad, record + at.grad_fn])
    return stages


@functools.cache
def _attribute_offset(name: str) -> int | None:
    """The gradient's in the autograd record, or that of a dict of hooks in the Python object."""
    at = offsets()
    if at is None:
        return None
    with torch.inference_mode(False), private.untraced():
        sample = torch.zeros(1, device="cpu", requires_grad=True)
        if name == "grad":
            sample.grad = gradient = torch.zeros(1, device="cpu")
            record = word_at(private.tensor_address(sample) + at.autograd)
            return offset_of(private.tensor_address(gradient), record, 0, _AUTOGRAD_BYTES)
        setattr(sample, name, hooks := OrderedDict[int, object]())
        return offset_of(id(hooks), id(sample), 2 * WORD, torch.Tensor.__basicsize__)


def attribute_words(tensor: torch.Tensor, name: str) -> Words | None:
    at, offset = offsets(), _attribute_offset(name)
    if at is None or offset is None:
        return None
    if name != "grad":
        return [[id(tensor) + offset]]
    with private.unobserved():
        pointer = private.tensor_address(tensor) + at.autograd
    record = word_at(pointer)
    return [[id(tensor) + at.tensor], [pointer], [record + offset] if record else []]


def storage_matcher(storages: Sequence[torch.UntypedStorage]) -> Callable[[], bool] | None:
    """A test that these storages, which the caller keeps alive, still have the memory that they have now."""
    at = offsets()
    if at is None:
        return None
    gather = gatherer([private.raw_storage_id(storage) + at.data for storage in storages])
    expected: bytes = gather().tobytes()
    return lambda: expected == gather().tobytes()


@functools.cache
def _memory_fields() -> range | None:
    """The bytes of a storage from its pointer to its size."""
    if (at := offsets()) is None:
        return None
    sample = torch.UntypedStorage(1000, device="cpu")
    # Between them lie the deleter, its argument and the device.
    size = offset_of(sample.nbytes(), private.raw_storage_id(sample), at.data, _STORAGE_BYTES)
    return range(at.data, size + WORD) if size == at.data + 4 * WORD else None


def can_swap_memory() -> bool:
    return _memory_fields() is not None


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """For storages of one allocator. The tensors on each get the other's memory. PyTorch 2.11 has no such call."""
    fields = _memory_fields()
    assert fields is not None
    one, other = (private.raw_storage_id(each) + fields.start for each in (first, second))
    before = ctypes.string_at(one, len(fields))
    ctypes.memmove(one, other, len(fields))
    ctypes.memmove(other, before, len(fields))
