"""Choosing the backend. Importing one imports its framework, so that waits for the first call."""

import importlib.util
import sys

from graphreplay.backend import Backend
from graphreplay.driver import api
from graphreplay.graph import adapters

_NOTHING_IMPORTED = "neither PyTorch nor another GPU library is in use"


def find_backend(name: str) -> Backend | tuple[str, str]:
    """The backend, or the kind and message of the reason why there is none. Under "auto", that can change."""
    if name == "off":
        return "off", "its backend is 'off'"
    has_others = name != "rehearsal" and bool(adapters.present() or "cuda.bindings.driver" in sys.modules)
    others_are_in_use = has_others and api.has_context()
    if sys.modules.get("torch") is None:
        if others_are_in_use or (adapters.active and name == "cuda"):
            return _without_torch()
        if name == "auto":
            return ("no_gpu_work", "it does no GPU work") if adapters.active else ("unsupported", _NOTHING_IMPORTED)
        if "torch" in sys.modules or importlib.util.find_spec("torch") is None:
            return _without_torch() if has_others else ("unsupported", "PyTorch is not installed")
    try:
        return _with_torch(name, others_are_in_use)
    except (AttributeError, ImportError) as error:
        # We use private parts of PyTorch, which a release may drop.
        return "version", f"this release of PyTorch lacks something that graphreplay needs ({error})"


def _with_torch(name: str, others_are_in_use: bool) -> Backend | tuple[str, str]:
    if name == "rehearsal":
        from graphreplay.rehearsal.backend import RehearsalBackend

        return RehearsalBackend()
    from graphreplay.frameworks.torch.cuda import backend as cuda

    if (cause := cuda.missing_gpu()) is not None:
        return _without_torch() if others_are_in_use else ("unsupported", cause)
    # Starting CUDA here would break a later fork in a program that keeps to the CPU.
    if name == "auto" and not (cuda.is_in_use() or others_are_in_use):
        return "no_gpu_work", "it does no GPU work"
    if (cause := api.unsupported_cause()) is not None:
        return "unsupported", cause
    return cuda.CudaBackend()


def _without_torch() -> Backend | tuple[str, str]:
    from graphreplay.frameworks.adapted.backend import AdaptedBackend

    cause = api.unsupported_cause()
    return AdaptedBackend() if cause is None else ("unsupported", cause)
