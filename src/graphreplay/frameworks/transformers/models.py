"""Says which models can take their decoding steps on a static cache that the user has not asked for."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from graphreplay.frameworks.torch import private, unplanned_attention
from graphreplay.frameworks.transformers import Request
from graphreplay.reasons import Reason, reason_here

_ATTENTION = ("sdpa", "eager")
_KNOWN_PACKAGES = {"transformers", "peft", "accelerate", "kernels", "torch", "contextlib", "graphreplay"}
_SEEN = {"past_key_values", "cache", "layer_past", "attention_mask"}


def _is_foreign(code: Any) -> bool:
    """Whether it, or a decorator of it, is from outside the packages that expect a static cache."""
    while code is not None:
        function = code.func if type(code) is functools.partial else code
        home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None)
        if str(home).partition(".")[0] not in _KNOWN_PACKAGES:
            return True
        code = getattr(code, "__wrapped__", None)
    return False


def _takes_cache(module: nn.Module) -> bool:
    """A subclass or a wrapper may take it among `**kwargs`."""
    forwards = (vars(cls).get("forward") for each in module.modules() for cls in type(each).__mro__)
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in forwards if each is not None)
    return any(code and not _SEEN.isdisjoint(code.co_varnames) for code in codes)


def _is_vouched_for(model: Any) -> bool:
    """A declaration that is inherited from transformers says nothing of other people's code."""
    owners = [model, *filter(_is_foreign, type(model).__mro__)]
    return any(vars(each).get("_can_compile_fullgraph") for each in owners)


def _drops_attention(module: nn.Module) -> bool:
    """Its random numbers are as many as the cache is long."""
    if "Attention" not in type(module).__name__:
        return False
    rates = [value for name, value in vars(module).items() if "dropout" in name]
    rates += [each.p for each in module.children() if isinstance(each, nn.Dropout)]
    return any(isinstance(each, float) and each > 0 for each in rates)


def _obstacle_in(module: Any, generates: bool) -> Reason | None:
    name = type(module).__name__
    if (hooks := private.forward_hooks_of(module)) and any(map(_is_foreign, hooks)) and _takes_cache(module):
        message = f"a hook on {name} would see another cache, and masks of another length"
        return reason_here("generation", message, "Remove that hook, or pass generate() a StaticCache of your own.")
    if module.training and _drops_attention(module):
        return reason_here("generation", f"dropout in {name} would draw other numbers", "Call model.eval() first.")
    if not generates:
        return None
    if not getattr(module, "_can_compile_fullgraph", False):
        message = f"{name} does not declare that it works with a static cache"
        return reason_here("generation", message, "If it does, pass generate() a StaticCache of your own.")
    if (attention := module.config.get_text_config(decoder=True)._attn_implementation) not in _ATTENTION:
        message = f"its attention is {attention!r}, whose shapes depend on the mask"
        return reason_here("generation", message, 'Load the model with attn_implementation="sdpa".')
    return None


def obstacle_among(request: Request, backend: str) -> Reason | None:
    """One in the request's modules."""
    models, generating = request.models, set(map(id, request.models))
    changed: list[Any] = []
    is_foreign_class: Callable[[type], bool] = functools.cache(lambda cls: _is_foreign(cls.forward))
    for module in request.modules:
        if (reason := _obstacle_in(module, id(module) in generating)) is not None:
            return reason
        if _is_foreign(vars(module).get("forward")) or is_foreign_class(type(module)):
            changed.append(module)
    if not any(map(_is_vouched_for, [request.model, *models])) and (seeing := list(filter(_takes_cache, changed))):
        message = (
            f"{type(seeing[0]).__name__}.forward is not transformers' own, and would see a cache and masks with padding"
        )
        return reason_here(
            "generation", message, "If it works with a static cache, set model._can_compile_fullgraph = True."
        )
    if backend == "cuda" and not any(each.device.type == "cuda" for each in models):
        return reason_here("no_gpu_work", "the model is not on a GPU")
    return None


def text_encoders_of(models: list[Any]) -> list[Any]:
    return [x.get_encoder() for x in models if x.config.is_encoder_decoder and x.main_input_name == "input_ids"]


def for_a_prompt(model: Any) -> contextlib.AbstractContextManager[Any]:
    """cuDNN would stall a request to plan its attention for each new length."""
    weight = next(model.parameters())
    if unplanned_attention.may_plan(weight.device, weight.dtype):
        return unplanned_attention.PromptAttention()
    return contextlib.nullcontext()
