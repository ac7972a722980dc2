"""`python -m graphreplay doctor` tells the truth about whole and broken machines."""

import ctypes
import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import graphreplay as gr
from graphreplay import doctor
from graphreplay.doctor import BINDINGS, CORE, CUPY, NUMBA, TORCH, TRITON, Installation
from graphreplay.driver import api, conditionals, nodes
from graphreplay.function.state import dict_words, words

CAPTURE, TORCH_ON_GPU, REHEARSAL = "capture and replay", "PyTorch on the GPU", "rehearsal"
REWIRING, REBINDING = "rewiring", "rebinding"
LOOPS, BRANCHES = "while_loop on the device", "cond and switch on the device"
DICTS, MONITORING = "quick guards on dicts", "checks on each raw launch, and source lines for CuPy's kernels"
RANDOM, OTHERS = "PyTorch's random ops, custom ops and Triton", "CuPy, Numba and raw launches in graphed functions"
ON_GPU = {CAPTURE, TORCH_ON_GPU, RANDOM, OTHERS, REWIRING, REBINDING, LOOPS, BRANCHES}


class Output:
    """`rows` has each label's text and `missing` each unavailable feature's, with the lines below it."""

    def __init__(self, text):
        self.rows, self.available, self.missing = {}, set(), {}
        for label, rest, below in re.findall(r"^(\S.*?)  +(.*)((?:\n .*)*)", text, re.MULTILINE):
            if label == "available":
                self.available.add(rest)
            elif label == "unavailable":
                assert re.fullmatch(r"\s+why: .+\s+fix: .+", below), text
                self.missing[rest] = below
            else:
                self.rows[label] = rest + below
        assert {*self.available, *self.missing} == {*ON_GPU, REHEARSAL, DICTS, MONITORING}, text


def run_doctor(python=sys.executable, path=None, **variables):
    path = sys.path if path is None else path  # Importing OpenCV spoils the old list, and puts a new one in its place.
    environment = os.environ | variables
    package_folder = Path(gr.__file__).parent.parent
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*path, package_folder]))
    command = [python, "-m", "graphreplay", "doctor"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return Output(child.stdout)


def install(folder, module, source, distribution=None, version="1.0"):
    (folder / module).mkdir()
    (folder / module / "__init__.py").write_text(source)
    if distribution:
        record = folder / f"{distribution.replace('-', '_')}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")


def test_this_machine_with_its_gpus_hidden():
    output = run_doctor(CUDA_VISIBLE_DEVICES="")
    assert output.rows["Python"].startswith(platform.python_version())
    assert output.rows["driver"].startswith("unusable")
    assert output.rows["PyTorch"].startswith(torch.__version__)
    assert ("not a CUDA build" in output.rows["PyTorch"]) == (torch.version.cuda is None)
    assert output.missing.keys() >= ON_GPU
    assert REHEARSAL in output.available
    assert (DICTS in output.available) == (sys.version_info < (3, 15))
    assert (MONITORING in output.available) == (sys.version_info >= (3, 12))


@pytest.fixture
def run_in_bare_environment(tmp_path):
    """Runs the command where only NumPy is installed, and whatever is put in `tmp_path`."""
    for name in ("numpy", "numpy.libs"):
        if (folder := Path(np.__file__).parent.with_name(name)).exists():
            (tmp_path / name).symlink_to(folder, target_is_directory=True)
    home = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    return functools.partial(run_doctor, home / ("Scripts" if os.name == "nt" else "bin") / "python", [tmp_path])


def test_nothing_installed(run_in_bare_environment, tmp_path):
    (tmp_path / "triton").mkdir()  # such as a checkout
    output = run_in_bare_environment()
    assert {output.rows[package.name] for package in doctor.PACKAGES} == {"not installed"}
    assert output.missing.keys() >= {*ON_GPU, REHEARSAL}
    assert 'pip install "cuda-bindings' in output.missing[CAPTURE]
    assert 'pip install "torch' in output.missing[REHEARSAL]


def test_packages_that_fail_to_import(run_in_bare_environment, tmp_path):
    install(tmp_path, "torch", "import os; os._exit(3)", "torch", "2.12.0")
    install(tmp_path, "cupy", "raise ImportError('advice') from OSError('no libnvrtc')", "cupy-cuda12x", "14.0.1")
    install(tmp_path, "triton", "import a_missing_dependency")
    install(tmp_path, "numba_cuda", "__version__ = '0.30.4'")  # without Numba
    (tmp_path / "cuda").mkdir()
    install(tmp_path / "cuda", "bindings", "raise ValueError('wrong size')")
    output = run_in_bare_environment()
    for name, parts in {
        "PyTorch": ("torch 2.12.0", "status 3"),
        "CuPy": ("cupy-cuda12x 14.0.1", "OSError: no libnvrtc"),
        "Triton": ("a_missing_dependency",),
        "numba-cuda": ("No module named 'numba'",),
        "cuda-bindings": ("ValueError: wrong size",),
    }.items():
        for part in ("fails to import", f"fix: Reinstall {name}", *parts):
            assert part in output.rows[name]
    assert "PyTorch fails to import" in output.missing[REHEARSAL]
    assert "cuda-bindings fails to import" in output.missing[CAPTURE]


@pytest.mark.parametrize("distribution", ["cupy", "cupy-cuda12x", "cupy-cuda13x", "cupy-rocm-7-0"])
def test_cupy_under_any_name_and_despite_its_chatter(run_in_bare_environment, tmp_path, distribution):
    source = "import atexit; atexit.register(print, 'bye'); print('hello', end=''); __version__ = '14.2.0'"
    install(tmp_path, "cupy", source, distribution, "14.2.0")
    install(tmp_path, "cupy_xarray", "", "cupy-xarray")
    assert run_in_bare_environment().rows["CuPy"] == f"14.2.0 ({distribution})"


def test_an_import_that_hangs(tmp_path, monkeypatch):
    install(tmp_path, "triton", "import time; time.sleep(60)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "_IMPORT_SECONDS", 0.2)
    assert doctor.probe(TRITON) == Installation(import_error="no end after 0.2 seconds")


@pytest.fixture
def machine(monkeypatch, capsys):
    """A made-up machine on which everything is available, until a test changes it."""
    packages = dict.fromkeys((CUPY, TRITON, NUMBA, CORE), Installation())
    packages |= {BINDINGS: Installation("13.3.1"), TORCH: Installation("2.11.0", None, "13.0", True)}
    driver = SimpleNamespace(
        cuDriverGetVersion=lambda: (0, 13000),
        cuDeviceGetCount=lambda: (0, 2),
        cuDeviceGet=lambda number: (0, number),
        cuDeviceGetName=lambda size, device: (0, f"Model {device}\0".encode().ljust(size)),
    )
    monkeypatch.setattr(doctor, "probe", packages.get)
    monkeypatch.setattr(api, "_load", lambda: (driver, None))
    monkeypatch.setattr(conditionals, "_kernel", lambda device: None)
    monkeypatch.setattr(nodes, "edge_data_fault", lambda: None)
    monkeypatch.setattr(words, "dict_version", lambda: 24)
    monkeypatch.setattr(doctor, "sys", SimpleNamespace(platform="linux", monitoring=None))

    def examine():
        assert doctor.main() == 0
        return Output(capsys.readouterr().out)

    return SimpleNamespace(packages=packages, driver=driver, examine=examine)


def test_a_whole_machine(machine):
    output = machine.examine()
    assert [output.rows[label] for label in ("driver", "GPU 0", "GPU 1")] == ["for CUDA 13.0", "Model 0", "Model 1"]
    assert output.rows["PyTorch"] == "2.11.0, built for CUDA 13.0, in the supported range of 2.11 and later"
    assert not output.missing


@pytest.mark.parametrize(
    ("version", "shown", "missing"),
    [
        (12030, "12.3", {OTHERS, REWIRING, REBINDING, LOOPS, BRANCHES}),
        (12040, "12.4", {BRANCHES}),
        (12070, "12.7", {BRANCHES}),
        (12080, "12.8", set()),
    ],
)
def test_older_drivers(machine, version, shown, missing):
    machine.driver.cuDriverGetVersion = lambda: (0, version)
    output = machine.examine()
    assert output.rows["driver"] == f"for CUDA {shown}"
    assert output.missing.keys() == missing
    assert all(f"is for {shown}" in text and "Update the NVIDIA driver" in text for text in output.missing.values())


def test_driver_calls_that_fail(machine):
    machine.driver.cuDriverGetVersion = lambda: ("CUDA_ERROR_UNKNOWN", None)
    output = machine.examine()
    assert "CUDA_ERROR_UNKNOWN" in output.rows["GPU"]
    assert "CUDA_ERROR_UNKNOWN" in output.missing[LOOPS]


def without_dict_words(patch):
    patch.setattr(words, "dict_version", lambda: None)
    patch.setattr(dict_words, "IS_KNOWN", False)


@pytest.mark.parametrize(
    ("fault", "feature", "fix"),
    [
        (lambda patch: patch.setattr(nodes, "edge_data_fault", lambda: "corrupt"), REWIRING, "cuda-bindings>=13.3.1"),
        (without_dict_words, DICTS, "3.11 to 3.14"),
        (lambda patch: patch.delattr(doctor.sys, "monitoring"), MONITORING, "3.12 or newer"),
    ],
)
def test_a_fault_costs_one_feature(machine, monkeypatch, fault, feature, fix):
    fault(monkeypatch)
    missing = machine.examine().missing
    assert missing.keys() == {feature}
    assert fix in missing[feature]


@pytest.mark.parametrize(
    ("failed", "missing"),
    [(None, set()), ("capture", {TORCH_ON_GPU, RANDOM}), ("random", {RANDOM}), ("history", {REWIRING, REBINDING})],
)
def test_the_outcome_of_the_self_test(machine, failed, missing):
    machine.packages[TORCH] = Installation("2.16.0", None, "13.0", True, {failed: "it went wrong"} if failed else {})
    output = machine.examine()
    assert output.rows["self-test"].split()[0] == ("failed" if failed else "passed")
    assert output.missing.keys() == missing
    assert all("it went wrong" in text for text in output.missing.values())


@pytest.mark.parametrize(("build", "fix"), [(None, "Install a CUDA build"), ("13.0", "one for CUDA 13.0")])
def test_a_pytorch_that_cannot_use_the_gpu(machine, build, fix):
    machine.packages[TORCH] = Installation("2.11.0", cuda_build=build)
    missing = machine.examine().missing
    assert missing.keys() == {TORCH_ON_GPU, RANDOM}
    assert fix in missing[TORCH_ON_GPU]


@pytest.mark.parametrize(
    ("version", "supported"), [("2.9.1", False), ("2.11.0+cpu", True), ("2.14.1", True), ("3.0.0a0+git1", True)]
)
def test_the_supported_range_is_the_one_that_pip_installs(machine, version, supported):
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["torch"]
    machine.packages[TORCH] = Installation(version)
    row = machine.examine().rows["PyTorch"]
    assert ("in the supported range" in row) == supported
    assert (f'fix: pip install "{requirement}"' in row) != supported


@pytest.mark.parametrize(
    ("numba", "numpy", "clash"), [("0.30.4", "2.5.0", True), ("0.30.4", "2.4.6", False), ("0.31.0", "2.5.0", False)]
)
def test_numba_beside_a_new_numpy(machine, monkeypatch, numba, numpy, clash):
    machine.packages[NUMBA] = Installation(numba)
    monkeypatch.setattr(doctor, "np", SimpleNamespace(__version__=numpy))
    assert ('fix: pip install "numpy<2.5"' in machine.examine().rows["numba-cuda"]) == clash


@pytest.mark.gpu
def test_this_machine_with_its_gpus():
    version = ctypes.c_int()
    ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    driver = version.value // 1000, version.value % 1000 // 10
    bindings = importlib.metadata.version("cuda-bindings")
    output = run_doctor()

    assert output.rows["driver"] == "for CUDA {}.{}".format(*driver)
    gpus = [text for label, text in output.rows.items() if label.startswith("GPU")]
    assert gpus == [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    assert output.rows["cuda-bindings"] == bindings
    assert output.rows["PyTorch"].startswith(f"{torch.__version__}, built for CUDA {torch.version.cuda}, in the")
    assert output.rows["self-test"] == "passed"
    expected = {
        CAPTURE: True,
        TORCH_ON_GPU: True,
        RANDOM: True,
        OTHERS: driver >= (12, 4),
        REWIRING: driver >= (12, 4) and tuple(map(int, bindings.split(".")[:3])) >= (13, 3, 1),
        REBINDING: driver >= (12, 4),
        LOOPS: driver >= (12, 4),
        BRANCHES: driver >= (12, 8),
    }
    assert {feature: feature in output.available for feature in ON_GPU} == expected, output.missing
