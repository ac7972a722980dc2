"""What graphreplay knows about the `generate` of Hugging Face's transformers.

This file works with any release, and imports nothing from it. The others need a release in `RELEASES`.
"""

import copy
import functools
import sys
from types import MethodType
from typing import Any

from graphreplay.reasons import Reason, reason_here

RELEASES = (5, 17), (5, 40)  # from the first, and before the second
_SEVERAL_TOKENS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


def can_generate(model: object) -> bool:
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    return mixin in type(model).__mro__


def is_generate(function: object) -> bool:
    """Whether this is a model's own `generate`, or that of a PEFT model around one."""
    if "transformers" not in sys.modules or type(function) is not MethodType:
        return False
    model = function.__self__
    is_named = getattr(function, "__name__", None) == "generate"
    return is_named and (
        can_generate(model) or any(str(cls.__module__).startswith("peft.") for cls in type(model).__mro__)
    )


class Request:
    """The arguments of one call of `generate`."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self._args, self._kwargs = model, args, kwargs
        self._config = args[1] if len(args) > 1 else kwargs.get("generation_config")
        self._defaults = getattr(model, "generation_config", None)

    def _setting(self, name: str) -> Any:
        if name in self._kwargs:
            return self._kwargs[name]
        value = getattr(self._config, name, None)
        return getattr(self._defaults, name, None) if value is None else value

    @functools.cached_property
    def modules(self) -> list[Any]:
        """Listed for each request, since nothing tells of a new module, hook or mode."""
        return list(self.model.modules())

    @functools.cached_property
    def models(self) -> list[Any]:
        """Those whose steps it may take."""
        return list(filter(can_generate, self.modules))

    def option_with_varying_steps(self) -> str | None:
        if self._setting("use_cache") is False:
            return "use_cache=False"
        return next((name for name in _SEVERAL_TOKENS if self._setting(name) is not None), None)

    def has_custom_loop(self) -> bool:
        return self._kwargs.get("custom_generate") is not None

    def has_static_cache(self) -> bool:
        """One that the user passed. It is not asked anything else, since its type may be unknown."""
        return any(getattr(each, "is_compileable", None) is True for each in self._kwargs.values())

    def without_compilation(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With a static cache, the library would hand the steps to torch.compile."""
        args, kwargs = self._args, self._kwargs
        if not (self._setting("cache_implementation") or self.has_static_cache()):
            return args, kwargs
        if self._config is None or "disable_compile" in kwargs:
            return args, kwargs | {"disable_compile": True}
        config = copy.copy(self._config)  # The library warns about options beside a config.
        config.disable_compile = True
        return (
            ((args[0], config, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"generation_config": config})
        )


def obstacle_for(request: Request, backend: str) -> Reason | None:
    """Why the request's steps cannot be taken on a static cache of ours."""
    version: str = sys.modules["transformers"].__version__
    if not RELEASES[0] <= tuple(int(part) for part in version.split(".")[:2] if part.isdigit()) < RELEASES[1]:
        fix = "Use a release of transformers that the README lists, or pass generate() a StaticCache of your own."
        return reason_here("version", f"graphreplay does not know the caches of transformers {version}", fix)
    if (option := request.option_with_varying_steps()) is not None:
        message = f"with {option}, its steps take varying numbers of tokens"
        return reason_here("generation", message, "Leave that option out, or pass use_cache=True.")
    from graphreplay.frameworks.transformers import models

    return models.obstacle_among(request, backend)
