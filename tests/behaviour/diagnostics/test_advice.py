"""Each fix that a report can give works when it is followed."""

import ast
import contextlib
import random
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same, counts

import graphreplay as gr
from behaviour.diagnostics.advice_programs import PROGRAMS

# The fixes that no program here follows, by their first words, under the reason for that.
WITHOUT_A_PROGRAM = {
    "test_every_optimizer.py follows them": [
        "Take LBFGS's step outside",
        "Keep the second beta fixed",
    ],
    "generation/test_plain_modes.py follows them": [
        "Leave that option out",
        "Leave output_attentions off",
        "Leave that argument out",
        "Leave the choice of cache",
        "Use the default cache",
        "Use the cache in a logits processor",
        "Call the model itself in that loop",
        "Call model.eval() first",
        "If it works with a static cache",
        "Take the steps under torch.no_grad()",
        "Remove that hook, or pass generate()",
        "If it does, pass generate()",
        "Use a release of transformers",
        "Load the model with attn_implementation",
        "Use fewer batch sizes",
        "Leave that row out",
        "Pass it a StaticCache",
        "Call generate() with its default options",
    ],
    "there is no GPU at all, or the installation is broken": [
        'Choose backend="cuda"',
        "See `python -m graphreplay doctor`",
        "Use a release of PyTorch",
        "Update the NVIDIA driver",
    ],
    "they are followed when the process starts": [
        "Import a CUDA build of PyTorch",
        "Use PyTorch's native allocator",
        "Unset PYTORCH_NO_CUDA_MEMORY_CACHING",
    ],
    "they need several GPUs or ranks": [
        "Communicate outside",
        "Graph the work of each device",
        "Graph the whole step, or the module inside",
        "Drop that option",
    ],
    "they depend on timing, or on the memory that is free": [
        "Free device memory",
        "Graph more work per call",
        "Change that state between calls",
    ],
    "they need CuPy, Numba or raw launches": [
        "Keep the value on the device, for instance with cupy.where",
        "Draw the numbers outside",
        "Do that outside",
        "Keep the data in a device array",
        "Wait after the call. Give kernels",
        "Allocate that array outside",
        "Define it once",
        "Move that part out",
        "Move that array to the GPU",
        "Ask outside",
        "Pass and return only PyTorch's own tensors",
        "Launch on graphreplay.current_stream()",
    ],
    "they need events, cuDNN, cuFFT or a custom attention kernel on a GPU": [
        "Call scaled_dot_product_attention instead",
        "Record and wait for that event outside",
        "Raise torch.backends.cuda.cufft_plan_cache.max_size",
        "Stack single recurrent layers",
    ],
    "they need native code that hides a tensor": [
        "Pass that tensor as an argument",
        "Make that tensor with torch.full",
    ],
    "it is for an optimizer that a later PyTorch adds": ["Take that step outside"],
    "it takes over 64 graphs of one backward pass": ["Use hooks, retain_grad() and autograd.grad on fewer"],
    "it asks for no change": ["Nothing needs fixing"],
    "they are the text of an error, and of no reason": [
        "Give the results the same structure",
        "Trying to backward through the graph",
        "No gradient can pass through",
        "A graph's resources could not be freed",
    ],
}


def run_program(program, device, wrap, followed, calls):
    """Returns its wrapper, the result of each call, and the wrapper's counts before the last."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    inputs, wrappers, results = torch.Generator().manual_seed(0), [], []

    def graphed(function, **options):
        wrappers.append(wrap(function, **options) if wrap else function)
        return wrappers[-1]

    with contextlib.ExitStack() as exits:
        run = SimpleNamespace(device=device, followed=followed, graphed=graphed, exits=exits)
        run.rand = lambda *shape: torch.randn(shape or (3, 4), generator=inputs).to(device)
        run.capturable = gr.capturable if wrap else lambda optimizer: optimizer
        call = program(run)
        for n in range(calls):
            before = wrap and counts(wrappers[0])
            results.append(call(n))
    return wrappers[0], results, before


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("program", "fixes", "calls", "on"), PROGRAMS)
def test_a_fix_works(graphed, device, program, fixes, calls, on):
    if on not in (None, device):
        pytest.skip(f"only the backend for {on} refuses it")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gr.FallbackWarning)
        fast, results, _ = run_program(program, device, graphed, False, calls)
    report = gr.report(fast)
    assert_same(results, run_program(program, device, None, False, calls)[1], tolerance=1e-5)
    assert any(all(fix in reason.fix for fix in fixes) for reason in report.reasons), report

    fast, results, (captures, replays, eager_calls) = run_program(program, device, graphed, True, calls)
    report = gr.report(fast)
    assert (report.captures, report.eager_calls, report.reasons) == (captures, eager_calls, []), report
    assert report.replays > replays
    assert_same(results, run_program(program, device, None, True, calls)[1], tolerance=1e-5)


def sentences(node):
    """The strings that are whole sentences, outside docstrings, errors and the log. A reason's message is a clause."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.Call) and re.search(r"(?i)error$|^log\.", ast.unparse(node.func)):
        return
    if not isinstance(node, ast.Constant | ast.JoinedStr):
        for child in ast.iter_child_nodes(node):
            yield from sentences(child)
        return
    parts = (getattr(each, "value", None) for each in getattr(node, "values", [node]))
    text = "".join(each if isinstance(each, str) else "{}" for each in parts)
    if found := re.fullmatch(r"(?:\{\} )?([A-Z][a-z]* .*\.)(?: \{\})?", text):
        yield found[1]


def test_each_fix_has_a_program_or_a_reason_for_having_none():
    package = Path(gr.__file__).parent
    no_fixes = {package / "demo.py", package / "doctor.py", *package.glob("reporting/page/*.py")}
    files = set(package.rglob("*.py")) - no_fixes - {package / "frameworks/torch/training/optimizers.py"}
    texts = {text for file in files for text in sentences(ast.parse(file.read_text(encoding="utf-8")))}
    followed = {fix for each in PROGRAMS for fix in each.values[1]}
    excused = {fix for fixes in WITHOUT_A_PROGRAM.values() for fix in fixes}
    assert not followed & excused
    assert [text for text in texts if not text.startswith((*followed, *excused))] == []
    assert [words for words in followed | excused if not any(text.startswith(words) for text in texts)] == []


@pytest.mark.parametrize(
    ("use", "scale", "how"),
    [
        (lambda x, n: x * x.new_ones(n).sum(), 1, "a size"),
        (lambda x, n: x[:n] * 2, 1, "n needs a graph for each value"),
        (lambda x, n: (x * 2, f"{n}"), 0.37, "it becomes text"),
        (lambda x, n: (x * 2, {n: x}), 0.37, "a key"),
    ],
)
@pytest.mark.falls_back(maybe=["changing_signature"])
def test_dynamic_is_not_proposed_for_a_size_a_text_or_a_key(graphed, rand, use, scale, how):
    fast = graphed(use)
    for n in range(1, 20):
        fast(rand(), n * scale)
    (reason,) = gr.report(fast).reasons
    assert "dynamic" not in reason.fix
    assert how in reason.message


@pytest.mark.parametrize("buckets", [None, "auto"])
def test_an_error_under_strict_has_the_advice_of_the_report(graphed, rand, buckets):
    fast = graphed(lambda x: x * len(f"{x.sum().item()}"), buckets=buckets, strict=True)
    with pytest.raises(gr.CaptureError) as raised:
        for _ in range(30):
            fast(rand())
    (reason,) = gr.report(fast).reasons
    assert str(raised.value).endswith(reason.fix)
    assert reason.fix.count("leave out buckets") == (buckets is not None)
