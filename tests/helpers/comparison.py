"""Comparing nested values that hold the arrays of any library."""

import collections
import io
import sys
from collections.abc import Mapping
from types import FunctionType, MethodType

import numpy as np


def assert_same(got, want, path="value", tolerance=None, seen=None):
    """Equal in type, structure and value; tensors also in layout. Classes are compared by name.

    PyTorch's tensors may differ by `tolerance`, which by default depends on the dtype. Other arrays must be equal.
    """
    seen = {} if seen is None else seen
    assert type(got).__qualname__ == type(want).__qualname__, f"{path}: {type(got)} against {type(want)}"
    if got is want or (id(want) in seen and seen[id(want)][0] is got):
        return
    seen[id(want)] = got, want
    if _is_of_pytorch(want, "Tensor"):
        _assert_same_tensor(got, want, path, tolerance)
    elif isinstance(want, np.ndarray) or hasattr(type(want), "__cuda_array_interface__"):
        assert type(got) is type(want), f"{path}: {type(got)} against {type(want)}"
        np.testing.assert_array_equal(_on_host(got), _on_host(want), path, strict=True)
    elif (parts := _parts(want)) is not None:
        others = _parts(got)
        assert list(others) == list(parts), f"{path}: {list(others)} against {list(parts)}"
        for key, part in parts.items():
            assert_same(others[key], part, f"{path}[{key!r}]", tolerance, seen)
    elif isinstance(want, float | complex):
        assert repr(got) == repr(want), f"{path}: {got!r} against {want!r}"
    elif type(want).__eq__ is not object.__eq__:
        assert got == want, f"{path}: {got!r} against {want!r}"


def _is_of_pytorch(value, name):
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, {"Tensor": torch.Tensor, "Module": torch.nn.Module}[name])


def _on_host(array):
    if isinstance(array, np.ndarray):
        return array
    return array.copy_to_host() if hasattr(array, "copy_to_host") else array.get()


def _assert_same_tensor(got, want, path, tolerance):
    import torch

    assert got.requires_grad == want.requires_grad, f"{path}: requires_grad is {got.requires_grad}"
    assert got.is_inference() == want.is_inference(), f"{path}: is_inference() is {got.is_inference()}"
    if tolerance is None:
        tolerance = {torch.float16: 1e-2, torch.bfloat16: 2e-2}.get(want.dtype, 1e-5 * want.is_floating_point())
    got, want = got.detach(), want.detach()
    alike = (got.dtype, got.device, got.layout) == (want.dtype, want.device, torch.strided)
    if not (alike and torch.equal(got, want)):  # the usual case, and much quicker to establish
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{path}: {text}"
        )
    if want.layout is torch.strided and want.numel():
        strides = [[step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1] for t in (got, want)]
        assert strides[0] == strides[1], f"{path}: strides {got.stride()} against {want.stride()}"


def _parts(value):
    if _is_of_pytorch(value, "Module"):
        return {"training": value.training, **value.state_dict()}
    if isinstance(value, io.StringIO):
        return {"text": value.getvalue()}
    if isinstance(value, FunctionType | MethodType | type):
        return {"name": value.__qualname__}
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    slots = [name for name in getattr(type(value), "__slots__", ()) if hasattr(value, name)]
    return getattr(value, "__dict__", None) or {name: getattr(value, name) for name in slots} or None
