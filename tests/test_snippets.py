"""Every Python block of the manual runs, in its page's order and in one namespace for each page.

Pages under docs/ start with `gr` and `torch`, and with what snippet_setup.py has for them. A block that says "falls
back" or "runs plainly", or names a fallback, must warn of one. No other may, and its graphed functions must replay.
"""

import ast
import contextlib
import importlib.util
import re
import socket
import sys
import textwrap
import types
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from snippet_setup import SETUPS

import graphreplay as gr
from graphreplay.function.wrapper import Graphed

ROOT = Path(__file__).parent.parent
FENCE = re.compile(r"^ *```python\b.*\n((?:.*\n)*?) *```", re.MULTILINE)
ABOUT_FALLBACK = re.compile(r"falls? ?back|runs? plainly", re.IGNORECASE)
GPU_PACKAGES = {"cupy", "cupyx", "triton", "numba", "cuda"}
GPU_NAMES = {"Graph", "StaticGraph", "UpdatingGraph", "capture"}


@dataclass(frozen=True)
class Block:
    line: int
    source: str

    @property
    def nodes(self):
        return list(ast.walk(ast.parse(self.source)))

    @property
    def gpu_packages(self):
        modules = [alias.name for node in self.nodes if isinstance(node, ast.Import) for alias in node.names]
        modules += [node.module for node in self.nodes if isinstance(node, ast.ImportFrom)]
        return sorted({module for module in modules if module.partition(".")[0] in GPU_PACKAGES})

    def lack(self, device):
        """What keeps it from running here, if anything."""
        names = {ast.unparse(node) for node in self.nodes if isinstance(node, ast.Attribute | ast.Name)}
        is_manual = GPU_NAMES & {name.rpartition(".")[2] for name in names}
        if device == "cpu" and (self.gpu_packages or is_manual or "torch.cuda" in names):
            return "a GPU"
        return " and ".join(module for module in self.gpu_packages if not is_installed(module))


def is_installed(module):
    # Numba has a numba.cuda of its own, which is not the supported one.
    names = ["numba", "numba_cuda"] if module.startswith("numba") else [module]
    if module.startswith("numba") and not hasattr(np, "row_stack"):
        return False  # numba-cuda 0.30 cannot compile without it.
    try:
        return all(map(importlib.util.find_spec, names))
    except ModuleNotFoundError:
        return False


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [Block(text.count("\n", 0, each.start(1)) + 1, textwrap.dedent(each[1])) for each in FENCE.finditer(text)]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks_of(page)]


def setup_name(page):
    return page.stem.replace("-", "_").lower()


def compile_from_file(block, path, device):
    """Triton and graphreplay's reasons read source files. Line numbers are the page's."""
    source = "\n" * (block.line - 1) + block.source
    if device == "cpu":
        source = re.sub(r"""(["'])cuda(:0)?\1""", '"cpu"', source).replace(".cuda()", ".cpu()")
    path.write_text(source, encoding="utf-8")
    return compile(source, path, "exec")


@pytest.fixture
def wrappers(monkeypatch):
    """Every graphed function that the test makes, whether or not a snippet names it."""
    made, initialize = [], Graphed.__init__

    def initialize_and_list(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        made.append(self)

    monkeypatch.setattr(Graphed, "__init__", initialize_and_list)
    yield made
    for wrapper in made:
        gr.release(wrapper)


@pytest.fixture
def run_page(device, wrappers, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHREPLAY_BACKEND", "rehearsal" if device == "cpu" else "auto")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a snippet must download nothing"))
    monkeypatch.chdir(tmp_path)

    def run_block(block, code, module):
        module.__file__, known = code.co_filename, len(wrappers)
        falls_back = ABOUT_FALLBACK.search(block.source)
        with pytest.warns(gr.FallbackWarning) if falls_back else contextlib.nullcontext():
            exec(code, vars(module))
        return [] if falls_back else wrappers[known:]

    def run(page):
        module = types.ModuleType(f"snippets_of_{setup_name(page)}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        if page.name != "README.md":
            module.gr, module.torch = gr, torch
        setup = SETUPS[setup_name(page)](module, device) if setup_name(page) in SETUPS else iter(())
        must_replay, left_out = [], []
        with warnings.catch_warnings():
            warnings.simplefilter("error", gr.FallbackWarning)
            next(setup, None)
            for block in blocks_of(page):
                code = compile_from_file(block, tmp_path / f"{module.__name__}_{block.line}.py", device)
                if lack := block.lack(device):
                    left_out.append(f"line {block.line} needs {lack}")
                else:
                    must_replay += run_block(block, code, module)
            if not left_out:
                next(setup, None)
        for report in map(gr.report, must_replay):
            assert report.replays or not report.eager_calls, f"{page.name} never replays {report}"
        if left_out:
            pytest.skip(f"{page.name}: {', '.join(left_out)}; any other block passed")

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, run_page):
    run_page(page)


def test_every_setup_has_a_page_with_blocks():
    assert SETUPS.keys() <= set(map(setup_name, PAGES))


REPLAYS = 'fast = gr.graphed(lambda x: x + 1)\nfor _ in range(8):\n    fast(torch.ones(2, device="cuda"))'
FALLS_BACK = REPLAYS.replace("x + 1", "x + len(str(x.sum().item()))")


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("blocks", "outcome", "message"),
    [
        ([REPLAYS.replace("8", "1")], AssertionError, "never replays"),
        ([FALLS_BACK], gr.FallbackWarning, "runs plainly"),
        ([REPLAYS + "  # falls back"], pytest.fail.Exception, "DID NOT WARN"),
        ([FALLS_BACK + "  # falls back", "raise KeyError(gr.report(fast).reasons[0].kind)"], KeyError, "host_read"),
        (["import inspect\ndef kernel(): ...", "raise KeyError(inspect.getsource(kernel))"], KeyError, "def kernel"),
        (["import cupy", "gr.Graph()", REPLAYS], pytest.skip.Exception, "line 2 needs a GPU, line 5 needs a GPU;"),
        (["import cupy\nreturn"], SyntaxError, "line 3"),
    ],
)
def test_what_a_new_page_comes_to(run_page, tmp_path, blocks, outcome, message):
    page = tmp_path / "new.md"
    page.write_text("".join(f"```python\n{block}\n```\n" for block in blocks))
    with pytest.raises((outcome, pytest.skip.Exception), match=message):  # a wrong skip must not pass for one
        run_page(page)
