"""Choosing the backend. Importing one imports its framework, so that waits for the first call."""

import importlib.util
import sys

from graphreplay.backend import Backend
from graphreplay.driver import api


def find_backend(name: str) -> Backend | tuple[str, str]:
    """The backend, or the kind and message of the reason why there is none. Under "auto", that can change."""
    if name == "off":
        return "off", "its backend is 'off'"
    if sys.modules.get("torch") is None:
        if name == "auto":
            return "unsupported", "PyTorch has not been imported"
        if "torch" in sys.modules or importlib.util.find_spec("torch") is None:
            return "unsupported", "PyTorch is not installed"
    if name == "rehearsal":
        from graphreplay.rehearsal.backend import RehearsalBackend

        return RehearsalBackend()
    from graphreplay.frameworks.torch.cuda import backend as cuda

    if (cause := cuda.missing_gpu()) is not None:
        return "unsupported", cause
    # Starting CUDA here would break a later fork in a program that keeps to the CPU.
    if name == "auto" and not cuda.is_in_use():
        return "no_gpu_work", "it does no GPU work"
    if (cause := api.unsupported_cause()) is not None:
        return "unsupported", cause
    return cuda.CudaBackend()
