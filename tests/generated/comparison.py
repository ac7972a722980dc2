"""Plays a scenario in two worlds, and compares them after every call."""

import numpy as np
import torch

from .world import World

# A copied argument is aligned differently, so another kernel may run.
TOLERANCES = {"float16": 3e-2, "float32": 1e-4, "float64": 1e-10}


def compare(scenario, device, wrap, reference=lambda function: function, exact=False):
    """Raise AssertionError where the two wrappers differ. Returns what `wrap` made."""
    actual, expected = World(scenario, device, wrap), World(scenario, device, reference)
    tolerance = 0 if exact else TOLERANCES[scenario.dtype]
    for number, run in enumerate(scenario.runs):
        for world in (expected, actual):
            world.change(run.change)
        for call in range(run.calls):
            for world in (expected, actual):
                world.call(run.arguments)
            found = _difference(actual, expected, tolerance)
            assert found is None, f"run {number}, call {call}: {found}"
    return actual.function


def _difference(actual, expected, tolerance):
    if not torch.equal(actual.random_state, expected.random_state):
        return "the random generator's state differs"
    ours, theirs = actual.tensors(), expected.tensors()
    if ours.keys() != theirs.keys():
        return "the number of results differs"
    for aspect in (_layouts, _identities, _sharing):
        for name, got, wanted in zip(ours, aspect(ours), aspect(theirs), strict=True):
            if got != wanted:
                return f"{name} differs in {aspect.__name__[1:]}: {got!r:.200} against {wanted!r:.200}"
    # One comparison for all, since each one waits for the device.
    if torch.equal(_flat(ours), _flat(theirs)):
        return None
    for name, got in ours.items():
        if not torch.allclose(got, theirs[name], rtol=tolerance, atol=tolerance):
            return f"{name} differs by up to {(got - theirs[name]).abs().max().item():.3g}"
    # Rounding must not build up over calls that feed each other.
    for name, got in ours.items():
        _unexpanded(got).copy_(_unexpanded(theirs[name]))
    return None


def _flat(tensors):
    return torch.cat([each.reshape(-1) for each in tensors.values()])


def _unexpanded(tensor):
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _layouts(tensors):
    return [(type(each), each.dtype, each.device, each.shape, each.stride()) for each in tensors.values()]


def _identities(tensors):
    first_names = {}
    return [first_names.setdefault(id(each), name) for name, each in tensors.items()]


def _sharing(tensors):
    """For each element, the first element of any tensor that lies at its address."""
    addresses = [_addresses(each) for each in tensors.values()]
    _, first, inverse = np.unique(np.concatenate(addresses), return_index=True, return_inverse=True)
    return [part.tolist() for part in np.split(first[inverse], np.cumsum([len(each) for each in addresses])[:-1])]


def _addresses(tensor):
    addresses = np.array([tensor.data_ptr()], dtype=np.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        addresses = np.add.outer(addresses, np.arange(size) * stride * tensor.itemsize).ravel()
    return addresses
