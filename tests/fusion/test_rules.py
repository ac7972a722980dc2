"""Each rule against PyTorch: bit for bit on a GPU, and within rounding on the CPU."""

import collections
import functools
import re

import pytest
import torch

from fusion import cases
from fusion.running import Compiled, differing
from graphreplay.driver import nvrtc
from graphreplay.frameworks.torch.fusion.rules import RULES
from graphreplay.passes.fusion import prelude

SUBJECTS = {"elementwise": cases.ELEMENTWISE, "moves": cases.MOVES, "reductions": cases.REDUCTIONS}
COMBINATIONS = [(name, dtype) for name in SUBJECTS for dtype in cases.FLOATS + cases.INTEGERS * (name != "reductions")]


@functools.cache
def compiled(subject, dtype, device):
    """The cases that apply, and their program."""
    generator, texts = torch.Generator().manual_seed(0), []
    matrices = (cases.tame_values if device == "cpu" else cases.every_kind_of_value)(dtype, generator)
    indices = torch.randperm(9, generator=generator), torch.randint(16, (3, 4), generator=generator)
    mask, supply = torch.rand(matrices[0].shape, generator=generator) < 0.5, torch.randn(1 << 22, generator=generator)

    def function(x, y, z, mask, rows, grid, supply):
        starts = iter(range(0, 1 << 20, 1024))

        def of(*shape):
            return supply[next(starts) :][: torch.Size(shape).numel()].view(shape)

        results = cases.evaluated(SUBJECTS[subject], x=x, y=y, z=z, mask=mask, rows=rows, grid=grid, of=of)
        texts.extend(results)
        return list(results.values())

    supply = (supply + 0.5).to(dtype) if subject == "reductions" else supply[:1].clone()
    return texts, Compiled(function, *(each.to(device) for each in (*matrices, mask, *indices, supply)))


@pytest.mark.gpu
@pytest.mark.parametrize(("subject", "dtype"), COMBINATIONS, ids=str)
def test_kernels_have_the_bits_of_pytorch(subject, dtype):
    texts, program = compiled(subject, dtype, "cuda")
    counts = [int(differing(*pair).sum()) for pair in zip(program.run(), program.expected, strict=True)]
    assert program.kernels
    assert not any(counts), {text: count for text, count in zip(texts, counts, strict=False) if count}


@pytest.mark.parametrize(("subject", "dtype"), COMBINATIONS, ids=str)
def test_the_same_source_agrees_with_pytorch_on_the_cpu(subject, dtype):
    texts, program = compiled(subject, dtype, "cpu")
    assert program.kernels
    for text, got, expected in zip(texts, program.run(), program.expected, strict=False):
        # A negative float has no defined value as an unsigned integer.
        is_undefined = dtype.is_floating_point and expected.dtype is torch.uint8
        # Only on a GPU does the place of a window of -inf depend on the layout.
        if not (is_undefined or ("permute" in text and "return_indices" in text)):
            error = max(tolerance(dtype), tolerance(expected.dtype))
            scale = 100 if subject == "reductions" and dtype.itemsize > 2 else 1
            assert torch.isclose(got.double(), expected.double(), error, error * scale, equal_nan=True).all(), text


def tolerance(dtype):
    """Some CUDA kernels use float32 constants for float64 too."""
    return max(8 * torch.finfo(dtype).eps, 1e-7) if dtype.is_floating_point else 0


@pytest.mark.gpu
def test_functions_have_the_bits_of_pytorch_for_every_float32():
    texts = [x for x in cases.ELEMENTWISE if re.fullmatch(r"(torch|F)\.\w+\(x\)|x \*\* .*", x)]
    step, wrong, x = 1 << 24, collections.Counter(), torch.empty(1 << 24, device="cuda")

    def results(x):
        return cases.evaluated(texts, x=x)

    program = Compiled(lambda x: list(results(x).values()), x)
    for start in range(-1 << 31, 1 << 31, step):
        x.view(torch.int32).copy_(torch.arange(start, start + step, device="cuda"))
        pairs = zip(results(x).items(), program.run(lambda tensors: tensors[0].copy_(x)), strict=False)
        wrong.update({text: differing(got, expected).sum() for (text, expected), got in pairs})
    assert len(wrong) > 40 and len(program.groups) == 1
    assert not {text: int(count) for text, count in wrong.items() if count}


def test_every_rule_has_a_case(device):
    programs = (
        compiled(subject, dtype, device)[1]
        for subject in SUBJECTS
        for dtype in (torch.float32, torch.int32)
        if (subject, dtype) in COMBINATIONS
    )
    used = {op.name.removesuffix("_") for program in programs for group in program.groups for op in group.ops}
    # Which batch norm runs depends on the device.
    assert set(RULES) - used <= {"cudnn_batch_norm" if device == "cpu" else ""}


@pytest.mark.parametrize(
    ("architecture", "dtypes"),
    [
        (75, [torch.bfloat16, torch.bool]),
        (80, [torch.float64]),
        (90, [torch.float16]),
        (120, [torch.float32, torch.int64]),
    ],
)
def test_nvrtc_compiles_every_rule(architecture, dtypes):
    pytest.importorskip("cuda.bindings")
    programs = [compiled(subject, dtype, "cpu")[1] for subject, dtype in COMBINATIONS if dtype in dtypes]
    sources = {prelude.DEVICE + prelude.COMMON + kernel.code for program in programs for kernel in program.kernels}
    nvrtc.compile_ahead(sources | {"no C++"}, architecture)
    misses = nvrtc.compile_to_cubin.cache_info().misses
    cubins = [nvrtc.compile_to_cubin(each, architecture) for each in sources]
    assert nvrtc.compile_to_cubin.cache_info().misses == misses
    assert cubins and all(each.startswith(b"\x7fELF") for each in cubins)


@pytest.mark.parametrize(("limit", "is_fused"), [(0, True), (255, True), (-1, False), (256, False)])
def test_a_number_beyond_an_integer_type_is_left_to_pytorch(limit, is_fused):
    program = Compiled(lambda x: [x.flip(0) == limit], torch.arange(256).to(torch.uint8))
    assert bool(program.groups) == is_fused and torch.equal(program.run()[0], program.expected[0])
