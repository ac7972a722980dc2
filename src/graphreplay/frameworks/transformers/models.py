"""Says which models can take their decoding steps on a static cache that the user has not asked for."""

import inspect
from typing import Any

from torch import nn

from graphreplay.frameworks.torch import private
from graphreplay.frameworks.transformers import can_generate
from graphreplay.reasons import Origin, Reason, origin_of_module, reason_here

_ATTENTION = ("sdpa", "eager")
_SEEN_BY_HOOKS = {"past_key_values", "cache", "layer_past", "attention_mask"}


def _takes_cache(module: nn.Module) -> bool:
    return not _SEEN_BY_HOOKS.isdisjoint(inspect.signature(type(module).forward).parameters)


def _has_users_hook(hooks: list[Any]) -> bool:
    return any(origin_of_module(getattr(hook, "__module__", None)) is not Origin.LIBRARY for hook in hooks)


def _obstacle_in(module: Any, generates: bool) -> Reason | None:
    name = type(module).__name__
    if (hooks := private.forward_hooks_of(module)) and _has_users_hook(hooks) and _takes_cache(module):
        message = f"a hook on {name} would see another cache, and masks of another length"
        return reason_here("generation", message, "Remove that hook, or pass generate() a StaticCache of your own.")
    if not generates:
        return None
    if not getattr(module, "_can_compile_fullgraph", False):
        message = f"{name} does not declare that it works with a static cache"
        return reason_here("generation", message, "If it does, pass generate() a StaticCache of your own.")
    if (attention := module.config.get_text_config(decoder=True)._attn_implementation) not in _ATTENTION:
        message = f"its attention is {attention!r}, whose shapes depend on the mask"
        return reason_here("generation", message, 'Load the model with attn_implementation="sdpa".')
    return None


def decoders_in(model: nn.Module, backend: str) -> list[Any] | Reason:
    """The models whose steps `model.generate` may take."""
    found: list[Any] = []
    for module in model.modules():
        generates = can_generate(module)
        if (reason := _obstacle_in(module, generates)) is not None:
            return reason
        if generates:
            found.append(module)
    if backend == "cuda" and not any(each.device.type == "cuda" for each in found):
        return reason_here("no_gpu_work", "the model is not on a GPU")
    return found
