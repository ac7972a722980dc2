"""What cuDNN's recurrent layers keep outside Python: the layout of their weights, and the state of their dropout."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.ambient import is_recording
from graphreplay.frameworks.torch.ops import Step
from graphreplay.frameworks.torch.tensors import layout_of, on_storage
from graphreplay.reasons import refuse

LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
FIX = "Stack single recurrent layers with nn.Dropout between them."

# By a layer's options and the places of its weights: the layout of its buffer, or None if flattening changes them.
_flat_layouts: dict[Hashable, tuple[Any, ...] | None] = {}
# By device, the state that was seen last. Graphs that use another are out of date.
_dropout_states: dict[int, torch.Tensor] = {}


def flat_weights(step: Step) -> torch.Tensor | None:
    """The result of flattening weights that are flat already. PyTorch would move them, so no graph would fit twice."""
    weights, *options = step.args
    if len(set(map(private.storage_id, weights))) > 1:
        return None
    storage, places = weights[0].untyped_storage(), tuple(layout_of(each)[:4] for each in weights)
    key = *options, places, storage.nbytes()
    if key not in _flat_layouts and not is_recording():
        aliases = [on_storage(storage, *each) for each in places]
        buffer = step.overload(aliases, *options)
        is_same = tuple(layout_of(each)[:4] for each in aliases) == places and buffer.nbytes == storage.nbytes()
        _flat_layouts[key] = layout_of(buffer)[:4] if is_same else None
    layout = _flat_layouts.get(key)
    return None if layout is None else on_storage(storage, *layout)


def dropout_state(step: Step) -> torch.Tensor | None:
    """All layers on a GPU share one. Once there is one, layers without dropout are given it too."""
    if step.op.name not in (private.CUDNN_RNN, private.CUDNN_RNN_BACKWARD):
        return None
    state: torch.Tensor | None = step.op.argument("dropout_state", step.args, step.kwargs)
    return state


def note_dropout(step: Step) -> None:
    """For an op that draws."""
    if step.op.name == private.CUDNN_RNN and (state := dropout_state(step)) is not None:
        _dropout_states[state.get_device()] = state


def dropout_test(state: torch.Tensor) -> Callable[[], bool]:
    """A test that a plain call would still use this state. After a new seed, the next one makes another."""
    device = state.get_device()
    with contextlib.suppress(LookupError):
        is_seeded = private.dropout_seeded_flag(device)

        def is_current() -> bool:
            if not is_seeded.value:
                _dropout_states.pop(device, None)
            return _dropout_states.get(device) is state and private.use_count(state) > 1

        return is_current
    raise refuse("generator_state", "this PyTorch does not show when cuDNN's dropout takes a new seed", FIX)
