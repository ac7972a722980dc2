"""The doctor command: what is installed, which features that allows, and the fix for each that it does not."""

import importlib.metadata
import json
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from graphreplay.driver import api, conditionals, devices, nodes, parameters
from graphreplay.function.state import dict_words, words
from graphreplay.reasons import FIXES

_IMPORT_SECONDS = 120
_LABEL_WIDTH = 15
_ANSWER_MARK = "\ngraphreplay doctor: "
# Run in a process of its own, because a broken native library can end the one that imports it.
_PROBE = f"""
import importlib, importlib.util, json, sys

def is_installed(name):
    parent = name.rpartition(".")[0]
    spec = (not parent or importlib.util.find_spec(parent)) and importlib.util.find_spec(name)
    return bool(spec and spec.origin)  # a mere folder of that name has no origin

def say(answer):
    print({_ANSWER_MARK!r} + json.dumps(answer), flush=True)

answer = {{}}
try:
    if is_installed(sys.argv[1]):
        package, *_ = map(importlib.import_module, sys.argv[1:])
        answer["version"] = str(package.__version__)
        if sys.argv[1] == "torch":
            answer.update(cuda_build=package.version.cuda, finds_gpu=package.cuda.is_available())
except Exception as error:
    cause = error.__cause__ or error  # CuPy wraps the cause in a page of advice
    answer = {{"import_error": ": ".join([type(cause).__name__, *str(cause).strip().splitlines()[:1]])}}
if answer.get("finds_gpu"):
    say(answer | {{"faults": {{"capture": "the self-test ends the process"}}}})
    try:
        from graphreplay.frameworks.torch.cuda import self_test

        answer["faults"] = {{name: fault for name, fault in self_test.run(0)._asdict().items() if fault}}
    except Exception as error:
        answer["faults"] = {{"capture": f"the self-test cannot run: {{error!r}}"}}
say(answer)
"""


@dataclass(frozen=True)
class Problem:
    cause: str
    fix: str


@dataclass(frozen=True)
class Package:
    name: str
    modules: tuple[str, ...]  # the first has the version
    distributions: str  # a pattern for the names that it is published under


@dataclass(frozen=True)
class Installation:
    """What importing a package showed. It has neither a version nor an error if it is not installed."""

    version: str | None = None
    import_error: str | None = None
    cuda_build: str | None = None
    finds_gpu: bool = False
    faults: dict[str, str] | None = None  # what the self-test on the GPU found, if it ran


BINDINGS = Package("cuda-bindings", ("cuda.bindings", "cuda.bindings.driver"), "cuda-bindings")
TORCH = Package("PyTorch", ("torch",), "torch")
CUPY = Package("CuPy", ("cupy",), r"(amd-)?cupy(-cuda\w+|-rocm[\w-]+)?")
TRITON = Package("Triton", ("triton",), "(pytorch-)?triton(-windows)?")
NUMBA = Package("numba-cuda", ("numba_cuda", "numba.cuda"), "numba-cuda")
CORE = Package("cuda.core", ("cuda.core",), "cuda-core")
PACKAGES = BINDINGS, TORCH, CUPY, TRITON, NUMBA, CORE

_OLDEST_TORCH = "2.11"
_INSTALL_TORCH = 'pip install "torch>=2.11"'
_INSTALL_BINDINGS = 'pip install "cuda-bindings>=12.9.4,<14", which exists for Linux and Windows'
_FIND_GPU = "Use an NVIDIA GPU that `nvidia-smi` lists and CUDA_VISIBLE_DEVICES does not hide."
_UPDATE_DRIVER = "Update the NVIDIA driver."


def main() -> int:
    print("\n".join(_report()))
    return 0


def _report() -> Iterator[str]:
    found = {package: probe(package) for package in PACKAGES}
    no_capture = _unusable(BINDINGS, found[BINDINGS], _INSTALL_BINDINGS) or _ask(api.unsupported_cause, _FIND_GPU)

    yield _row("Python", f"{platform.python_version()} ({platform.python_implementation()}, {sys.platform})")
    yield _row("NumPy", np.__version__)
    for label, text in _hardware(no_capture):
        yield _row(label, text)
    for package, installation in found.items():
        yield _row(package.name, _describe(package, installation), _package_problem(package, installation))
    if (faults := found[TORCH].faults) is not None and not no_capture:
        causes = "; ".join(dict.fromkeys(faults.values()))
        yield _row("self-test", "failed", Problem(causes, FIXES["version"])) if faults else _row("self-test", "passed")
    yield ""
    for feature, problem in _features(no_capture, found[TORCH]).items():
        yield _row("unavailable" if problem else "available", feature, problem)


def probe(package: Package) -> Installation:
    command = [sys.executable, "-c", _PROBE, *package.modules]
    try:
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return Installation(import_error=f"no end after {_IMPORT_SECONDS} seconds")
    _, answered, answer = child.stdout.rpartition(_ANSWER_MARK)
    if not answered:
        return Installation(import_error=f"it ends the process with status {child.returncode}")
    return Installation(**json.loads(answer.splitlines()[0]))


def _row(label: str, text: str, problem: Problem | None = None) -> str:
    row, indent = f"{label:<{_LABEL_WIDTH}}{text}", " " * (_LABEL_WIDTH + 2)
    return f"{row}\n{indent}why: {problem.cause}\n{indent}fix: {problem.fix}" if problem else row


def _hardware(no_capture: Problem | None) -> Iterator[tuple[str, str]]:
    if no_capture:
        yield "driver", f"unusable: {no_capture.cause}"
        return
    try:
        yield "driver", f"for CUDA {api.version_text(api.driver_version())}"
        yield from ((f"GPU {number}", name) for number, name in enumerate(devices.device_names()))
    except RuntimeError as error:
        yield "GPU", f"unknown: {error}"


def _describe(package: Package, installation: Installation) -> str:
    if installation.import_error:
        listed = ", ".join(f"{name} {version}" for name, version in _distributions(package).items())
        return f"installed ({listed}), but fails to import" if listed else "installed, but fails to import"
    if installation.version is None:
        return "not installed"
    if package is TORCH:
        build = f"built for CUDA {installation.cuda_build}" if installation.cuda_build else "not a CUDA build"
        support = "in" if _is_supported_torch(installation.version) else "outside"
        return f"{installation.version}, {build}, {support} the supported range of {_OLDEST_TORCH} and later"
    # The name of CuPy's distribution tells which CUDA it is for.
    names = ", ".join(_distributions(package)) if package is CUPY else ""
    return f"{installation.version} ({names})" if names else installation.version


def _distributions(package: Package) -> dict[str, str]:
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        name = re.sub(r"[_.]", "-", distribution.name or "").lower()
        if re.fullmatch(package.distributions, name):
            versions.setdefault(name, distribution.version)
    return versions


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _is_supported_torch(version: str) -> bool:
    return _release(_OLDEST_TORCH) <= _release(version)


def _repair(package: Package) -> str:
    return f'Reinstall {package.name}. `python -c "import {package.modules[-1]}"` shows the whole error.'


def _package_problem(package: Package, installation: Installation) -> Problem | None:
    if installation.import_error:
        return Problem(installation.import_error, _repair(package))
    if installation.version is None:
        return None
    if package is TORCH and not _is_supported_torch(installation.version):
        return Problem("graphreplay relies on parts of PyTorch that older releases lack", _INSTALL_TORCH)
    if package is NUMBA and _release(installation.version) == (0, 30) and _release(np.__version__) >= (2, 5):
        cause = f"it cannot compile any kernel beside NumPy {np.__version__}, which has no np.row_stack"
        return Problem(cause, 'pip install "numpy<2.5"')
    return None


def _unusable(package: Package, installation: Installation, install: str) -> Problem | None:
    if installation.import_error:
        return Problem(f"{package.name} fails to import", _repair(package))
    return None if installation.version else Problem(f"{package.name} is not installed", install)


def _ask(find_cause: Callable[[], str | None], fix: str) -> Problem | None:
    try:
        cause = find_cause()
    except RuntimeError as error:  # a failed driver call, or one that this driver does not have
        cause = str(error)
    return Problem(cause, fix) if cause else None


def _features(no_capture: Problem | None, torch: Installation) -> dict[str, Problem | None]:
    no_torch = _unusable(TORCH, torch, _INSTALL_TORCH)
    no_gpu = no_capture and Problem("it needs capture and replay", no_capture.fix)
    no_parameters = no_gpu or _ask(parameters.parameter_info_fault, _UPDATE_DRIVER)
    newer_bindings = 'pip install "cuda-bindings>=13.3.1,<14". It needs a driver and frameworks for CUDA 13.'
    failed = {name: Problem(fault, FIXES["version"]) for name, fault in (torch.faults or {}).items()}
    no_passes = no_parameters or failed.get("history")
    no_torch_graphs = no_torch or _torch_gpu_problem(torch, no_gpu) or failed.get("capture")
    return {
        "capture and replay": no_capture,
        "PyTorch on the GPU": no_torch_graphs,
        "PyTorch's random ops, custom ops and Triton": no_torch_graphs or failed.get("random"),
        "rehearsal": no_torch,
        "rewiring": no_passes or _ask(nodes.edge_data_fault, newer_bindings),
        "rebinding": no_passes,
        "CuPy, Numba and raw launches in graphed functions": no_parameters,
        "while_loop on the device": no_gpu or _conditional_problem("WHILE"),
        "cond and switch on the device": no_gpu or _conditional_problem("IF") or _conditional_problem("SWITCH"),
        "quick guards on dicts": _dict_guard_problem(),
        "checks on each raw launch, and source lines for CuPy's kernels": _monitoring_problem(),
    }


def _torch_gpu_problem(torch: Installation, no_gpu: Problem | None) -> Problem | None:
    if torch.cuda_build is None:
        return Problem("this build of PyTorch has no CUDA support", "Install a CUDA build, as pytorch.org describes.")
    if no_gpu or torch.finds_gpu:
        return no_gpu
    fix = f"Update the NVIDIA driver to one for CUDA {torch.cuda_build}, or install a PyTorch built for this driver."
    return Problem("PyTorch cannot use the GPU that the driver lists", fix)


def _conditional_problem(kind: str) -> Problem | None:
    return _ask(lambda: conditionals.unsupported_cause(kind, 0), _UPDATE_DRIVER)


def _dict_guard_problem() -> Problem | None:
    if words.dict_version() is not None or dict_words.IS_KNOWN:
        return None
    cause = "the layout of this Python's dicts is not known, so guards compare their items: as safe, but slower"
    return Problem(cause, "Use 64-bit CPython 3.11 to 3.14.")


def _monitoring_problem() -> Problem | None:
    return None if hasattr(sys, "monitoring") else Problem("they need sys.monitoring", "Use Python 3.12 or newer.")
