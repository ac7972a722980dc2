"""The kernels of optimize="fast", against the same ops in float64. They must be about as accurate as PyTorch's."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

from fusion.running import Compiled
from graphreplay.driver import nvrtc
from graphreplay.frameworks.torch.fusion.selection import approximate
from graphreplay.frameworks.torch.rewrites import approximated_ops
from graphreplay.passes.fusion import prelude
from graphreplay.tuning import TUNING

aten = torch.ops.aten
DTYPES = torch.float16, torch.bfloat16, torch.float32
MOST_ERROR = 1.5  # times PyTorch's own


def attention(q, k, v, mask=None, **options):
    """Float64 has no fused kernel on a GPU, and float32 none for grouped heads."""
    k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


def filled_to(count, keys, like, filling=-torch.inf):
    return torch.where(torch.arange(keys, device=like.device) < count, 0, filling).to(like.dtype).view(1, 1, 1, keys)


def rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gated_block(x, scale, gate, up, down):
    normal = rms_norm(x, scale)
    return x + F.linear(F.silu(F.linear(normal, gate) / 8) * F.linear(normal, up) / 8, down) / 8


def layer_norm_gradients(g, x, w):
    _, mean, rstd = aten.native_layer_norm(x, w.shape, w, w, 1e-5)
    return aten.native_layer_norm_backward(g, x, w.shape, mean, rstd, w, w, [True] * 3)


def group_norm_gradients(g, x, w):
    sizes = *x.shape, 4
    _, mean, rstd = aten.native_group_norm(x, w, w, *sizes, 1e-5)
    return aten.native_group_norm_backward(g, x, mean, rstd, w, *sizes, [True] * 3)


def rms_norm_gradients(g, x, w):
    return aten._fused_rms_norm_backward(g, x, w.shape, aten._fused_rms_norm(x, w.shape, w, 1e-6)[1], w, [True] * 2)


def max_pool_gradient(g, x):
    window = [3, 3], [2, 2], [1, 1], [1, 1], False
    return aten.max_pool2d_with_indices_backward(g, x, *window, aten.max_pool2d_with_indices(x, *window)[1])


def average_pool_gradient(g, x):
    return aten.avg_pool2d_backward(g, x, [3, 2], [2, 1], [1, 0], False, True, None)


# The function, the shapes of its operands, and the kernels that it should take.
PRODUCTS = {
    "one row": (F.linear, [(1, 576), (72, 576)], 1),
    "bias, ragged": (F.linear, [(5, 40), (51, 40), (51,)], 1),
    "long": (F.linear, [(16, 4424), (16, 4424)], 1),
    "transposed weight": (lambda b, x, w: torch.addmm(b, x, w), [(3, 44), (3, 64), (64, 44)], 1),
    "strided rows": (lambda x, w: F.linear(x[::2, 1:65], w[1:, 3:67]), [(22, 70), (30, 67)], 1),
    "many rows": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [(70, 136), (72, 136), (72,)], 1),
    "siblings": (lambda x, *w: [F.linear(x, each) for each in w], [(2, 4, 64), (48, 64), (16, 64), (16, 64)], 1),
    "layer norm first": (lambda x, w: F.linear(F.layer_norm(x, [64]), w).relu_(), [(7, 64), (24, 64)], 1),
    "gated block": (gated_block, [(1, 3, 64), (64,), (96, 64), (96, 64), (64, 96)], 2),
    "halves": (lambda x, w: torch.mul(*F.linear(x, w).chunk(2, -1)), [(4, 32), (64, 32)], 2),
    "outer": (lambda a, b: torch.bmm(a, b) * 2, [(2, 32, 1), (2, 1, 9)], 1),
}
ATTENTION = {
    "plain": (attention, [(2, 3, 1, 64), (2, 3, 37, 64), (2, 3, 37, 64)], 1),
    "causal": (functools.partial(attention, is_causal=True, scale=0.2), [(1, 2, 8, 32)] * 3, 1),
    "grouped": (lambda q, k, v: attention(q, k, v, filled_to(300, 512, q)), [(1, 6, 1, 64), *[(1, 2, 512, 64)] * 2], 1),
    "lowest": (
        lambda q, k, v: attention(q, k, v, filled_to(9, 64, q, -65504)),
        [(1, 2, 2, 128), *[(1, 2, 64, 128)] * 2],
        1,
    ),
    "long, biased": (attention, [(1, 2, 1, 80), *[(1, 2, 2096, 80)] * 2, (1, 2, 1, 2096)], 1),
    "heads last": (lambda *x: attention(*(each.transpose(1, 2) for each in x)), [(2, 3, 2, 16)] * 3, 1),
}
REDUCTIONS = {
    "sum of rows": (lambda x: x.sum(-1), [(40, 777)], 1),
    "sum of columns": (lambda x: x.sum(0), [(512, 40)], 1),
    "mean of images": (lambda x: (x + 1).mean((-1, -2), keepdim=True), [(2, 24, 7, 7)], 1),
    "normalize": (F.normalize, [(9, 384)], 1),
    "softmax": (lambda x: (x * 3).softmax(-1), [(2, 3, 1030)], 1),
    "log softmax": (lambda x: x.log_softmax(1), [(33, 10)], 1),
    "softmax gradient": (lambda g, x: aten._softmax_backward_data(g, x.softmax(1), 1, x.dtype), [(9, 200)] * 2, 1),
    "log softmax gradient": (
        lambda g, x: aten._log_softmax_backward_data(g, x.log_softmax(1), 1, x.dtype),
        [(9, 200)] * 2,
        1,
    ),
    "layer norm": (lambda x, w, b: F.layer_norm(x + 3, w.shape, w, b), [(6, 3, 85), (3, 85), (3, 85)], 1),
    "large mean": (lambda x: [F.layer_norm(x, x.shape[1:]), x.var(1)], [(32, 1000)], 1),
    "layer norm gradients": (layer_norm_gradients, [(24, 136), (24, 136), (136,)], 2),
    "group norm": (lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)), [(2, 12, 5, 6), (12,), (12,)], 1),
    "group norm gradients": (group_norm_gradients, [(3, 40, 20), (3, 40, 20), (40,)], 2),
    "deviation": (lambda x: [x.std(-1), (x + 9).var(-1, correction=0, keepdim=True)], [(12, 200)], 1),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, (2, 3)).relu(), [(2, 5, 8, 9)], 1),
    "max pool gradient": (max_pool_gradient, [(2, 3, 5, 4), (2, 3, 9, 8)], 2),
    "average pool gradient": (average_pool_gradient, [(2, 3, 5, 7), (2, 3, 9, 8)], 1),
    "rms norm gradients": (rms_norm_gradients, [(24, 136), (24, 136), (136,)], 2),
    "rms norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), [(5, 2048), (2048,)], 1),
}
CASES = PRODUCTS | ATTENTION | REDUCTIONS


def as_list(results):
    return [results] if torch.is_tensor(results) else list(results)


def compiled_ways(name, dtype, device):
    """The case in each of the ways that could be chosen."""
    function, shapes, _ = CASES[name]
    tensors = [(torch.randn(shape, device=device) + 1000 * (name == "large mean")).to(dtype) for shape in shapes]
    for way in itertools.count(1):
        counts = []

        def choose(options, way=way, counts=counts):
            counts.extend(map(len, options))
            return [ways[min(way, len(ways) - 1)] for ways in options]

        rewrite = functools.partial(approximate, choose=choose)
        yield tensors, Compiled(lambda *x: as_list(function(*x)), *tensors, rewrite=rewrite)
        if way + 1 >= max(counts):
            return


def assert_accurate(name, dtype, device):
    for tensors, compiled in compiled_ways(name, dtype, device):
        unfused = [each.name for each in compiled.program.body if each.makes and each not in compiled.groups]
        assert approximated_ops(compiled.program) and set(unfused) <= {"arange"}, str(compiled.program)
        assert len(compiled.kernels) <= CASES[name][2] + bool(unfused), str(compiled.program)
        exact = as_list(CASES[name][0](*(each.double() for each in tensors)))
        for ours, theirs, wanted in zip(compiled.run(), compiled.expected, exact, strict=False):
            assert ours.stride() == theirs.stride()
            # With few elements, PyTorch may just be lucky.
            least = torch.finfo(dtype).eps / 2 * wanted.norm()
            assert (ours - wanted).norm() <= MOST_ERROR * max((theirs - wanted).norm(), least)


@pytest.mark.parametrize("name", CASES)
def test_the_error_is_about_that_of_pytorch(name, device):
    if (name, device) == ("rms norm gradients", "cpu"):
        pytest.skip("only a GPU has that op")
    for dtype in DTYPES if device == "cuda" else [DTYPES[(len(name) + 1) % 3]]:
        assert_accurate(name, dtype, device)


@pytest.mark.parametrize("architecture", [75, 80])
@pytest.mark.parametrize("name", ["bias, ragged", "many rows", "gated block"])
def test_older_cards_take_other_instructions(name, architecture, device, monkeypatch):
    monkeypatch.setattr(TUNING, "newest_architecture", architecture)
    assert_accurate(name, torch.bfloat16, device)


def test_a_norm_that_keeps_its_rule_can_still_join_a_product(device):
    def only_products(options):
        return [ways[ways[0].name == "mm"] for ways in options]

    function, shapes, _ = CASES["layer norm first"]
    tensors = [torch.randn(shape, device=device) for shape in shapes]
    rewrite = functools.partial(approximate, choose=only_products)
    compiled = Compiled(lambda *x: [function(*x)], *tensors, rewrite=rewrite)
    (kernel,) = compiled.kernels
    assert "Moments" in kernel.code
    torch.testing.assert_close(compiled.run(), compiled.expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("architecture", "dtype"), [(75, torch.bfloat16), (90, torch.float16), (120, torch.float32)])
def test_nvrtc_compiles_them(architecture, dtype):
    pytest.importorskip("cuda.bindings")
    names = "gated block", "grouped", "softmax"
    kernels = [kernel for name in names for kernel in next(compiled_ways(name, dtype, "cpu"))[1].kernels]
    cubins = [nvrtc.compile_to_cubin(prelude.DEVICE + prelude.COMMON + each.code, architecture) for each in kernels]
    assert cubins and all(each.startswith(b"\x7fELF") for each in cubins)
