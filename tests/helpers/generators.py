"""Random inputs, and the state of every generator that a call could draw from."""

import random

import numpy as np

host_inputs = np.random.default_rng(1)


def seed_host_inputs(seed):
    host_inputs.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def normal(*shape, dtype=np.float32):
    """New values on each call, drawn without touching the generators that programs use."""
    return host_inputs.standard_normal(shape, dtype)


def _generators(device):
    """How to get and set each one's state. PyTorch's are included if a device is given."""
    bits = host_inputs.bit_generator
    found = {
        "python": (random.getstate, random.setstate),
        "numpy": (np.random.get_state, np.random.set_state),
        "host inputs": (lambda: bits.state, lambda state: setattr(bits, "state", state)),
    }
    if device is not None:
        import torch

        from helpers.pytorch import inputs

        found["inputs"] = inputs.get_state, inputs.set_state
        found["cpu"] = torch.get_rng_state, torch.set_rng_state
        if device == "cuda":
            found["cuda"] = torch.cuda.get_rng_state, torch.cuda.set_rng_state
    return found


def generator_states(device):
    return {name: get() for name, (get, _) in _generators(device).items()}


def restore_generators(states, device):
    for name, (_, restore) in _generators(device).items():
        restore(states[name])


def assert_generators_at(states, device):
    for name, state in generator_states(device).items():
        assert _comparable(state) == _comparable(states[name]), f"the {name} generator is not where it should be"


def _comparable(state):
    if isinstance(state, tuple):
        return [part.tobytes() if isinstance(part, np.ndarray) else part for part in state]
    return state if isinstance(state, dict) else state.numpy().tobytes()
