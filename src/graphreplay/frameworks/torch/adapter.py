"""The `Adapter` for tensors, for a call in which they share memory with other libraries' arrays."""

from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.tensors import is_dense, on_storage
from graphreplay.graph import adapters
from graphreplay.graph.adapters import Adapter
from graphreplay.graph.layouts import Layout, span_of


class _Bytes:
    def __init__(self, start: int, end: int, owner: object) -> None:
        self.__cuda_array_interface__ = {
            "shape": (end - start,),
            "typestr": "|u1",
            "data": (start, False),
            "version": 2,
        }
        self._owner = owner


class _TensorAdapter(Adapter):
    array_type = torch.Tensor

    def allocate(self, size: int) -> tuple[int, object]:
        block = torch.empty(size, dtype=torch.uint8, device="cuda")
        return block.data_ptr(), block

    def view(self, layout: Layout, owner: object) -> torch.Tensor:
        (start, end), size = span_of(layout), layout.dtype.itemsize
        device, strides = torch.device("cuda", layout.device), [each // size for each in layout.strides]
        if start == end:
            return torch.empty_strided(layout.shape, strides, dtype=layout.dtype, device=device)
        if not isinstance(owner, torch.Tensor):
            owner = torch.as_tensor(_Bytes(start, end, owner), device=device)
        storage = owner.untyped_storage()
        offset = (layout.address - storage.data_ptr()) // size
        if owner.dtype is layout.dtype:
            return owner.as_strided(layout.shape, strides, offset)
        return on_storage(storage, layout.dtype, offset, layout.shape, strides)

    def layout(self, array: Any) -> Layout | None:
        with private.unobserved():
            if not (array.is_cuda and is_dense(array)) or array.is_conj() or array.is_neg():
                return None
            if torch.nn.parameter.is_lazy(array):
                return None
            size = array.itemsize
            strides = tuple([each * size for each in array.stride()])
            return Layout(array.data_ptr(), tuple(array.shape), strides, array.dtype, array.get_device())


_TENSORS = _TensorAdapter()


def adapter_for(array: Any) -> Adapter:
    return adapters.adapter_of(array) or _TENSORS
