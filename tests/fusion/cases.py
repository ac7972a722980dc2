"""Uses of each rule. To add a rule, add a line here."""

import math
import re

import torch
import torch.nn.functional as F

aten = torch.ops.aten
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]

_UNARY = """neg abs sign sgn reciprocal exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf
sqrt rsqrt floor ceil trunc round isnan logical_not bitwise_not relu sigmoid clone zeros_like ones_like"""
_BINARY = """add sub mul div pow atan2 maximum minimum eq ne lt le gt ge logical_and logical_or bitwise_and bitwise_or
bitwise_xor"""
_ACTIVATIONS = "silu gelu hardtanh relu6 leaky_relu hardsigmoid hardswish elu softplus mish"


def listed(text):
    return [each.strip() for each in re.split("[;\n]", text) if each.strip()]


_ON_LISTS = listed("""
add([x, z], [y, y], alpha=0.3); add([x, y], 0.1); sub([x, y], 1); neg([x, y]); sqrt([x, y]); reciprocal([x, y])
mul([x, y], 0.999); mul([x, y], z[0, 0]); mul([x, y], [0.3, 0.7]); pow(0.9, [x, y]); lerp([x, y], [z, z], 0.1)
div([x, y], [z, z]); div([x, y], 0.3); addcmul([x, y], [z, z], [x, x], 0.001)
addcdiv([x, y], [z, z], [x, x]); addcdiv([x, y], [z, z], [x, x], [0.3, 0.7])
clamp_max([x, y], 1); clamp_min([x, y], 1); div([x, y], [0.3, 0.7])
""")

# Expressions in three matrices x, y and z of the dtype under test, a mask, and indices `rows` and `grid`.
ELEMENTWISE = [
    *(f"torch.{name}(x)" for name in _UNARY.split()),
    *(f"torch.{name}(x, y)" for name in _BINARY.split()),
    *(f"F.{name}(x)" for name in _ACTIVATIONS.split()),
    *(f"torch._foreach_{call}[1]" for call in _ON_LISTS),
    *(f"x {sign} {n}" for sign in ("+", "-", "*", "/", "<", "==") for n in (3, 0.1, -1e-7, 70000.5)),
    *(f"x ** {n}" for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)),
    *(f"x.to({dtype})" for dtype in FLOATS + INTEGERS),
]
ELEMENTWISE += listed("""
x * 1; x + 0; -(-x); x / 7; x / 0.3; x / math.sqrt(48); x + 2**40; 2.5 - x; 3 - x; 0.9 ** x; x // 3; x % 5
x * y.flip(0).float(); x * mask; x * y[0, 5].double(); x + y[:, :1]; torch.div(x, 7, rounding_mode="floor")
torch.add(x, y, alpha=3); torch.add(x, y, alpha=0.3); torch.add(x, 0.7, alpha=0.3)
torch.sub(x, y, alpha=0.3); torch.rsub(x, y, alpha=0.3)
x.clamp(-1, 2); x.clamp(min=0.1); x.clamp(max=0); x.clamp_min(0); x.clamp_max(0.3); x.clamp(0.1, 0.7)
x.lerp(y, 0.1); x.lerp(y, 0.9); x.lerp(y, z)
x.addcmul(y, z); x.addcmul(y, z, value=0.3); x.addcdiv(y, z); x.addcdiv(y, z, value=-0.3)
torch.where(mask, x, y); torch.where(mask, x, 1)
x.masked_fill(mask, 1); x.masked_fill(mask, 0.1); x.masked_fill(mask, y[0, 0])
F.gelu(x, approximate="tanh"); F.elu(x, 0.3); F.selu(x); F.softplus(x, 0.7, 3); F.leaky_relu(x, 0.3)
F.hardtanh(x, -0.1, 0.3); aten.hardtanh_backward(x, y, -0.1, 6); aten.threshold_backward(x, y, 0)
aten.leaky_relu_backward(x, y, 0.3, False); aten.sigmoid_backward(x, y); aten.tanh_backward(x, y)
aten.silu_backward(x, y); aten.gelu_backward(x, y); aten.native_dropout_backward(x, mask, 1 / 0.9)
x.clone().add_(y); x.clone().mul_(y.float()); x.clone().lt_(y); torch.mul(x, y, out=torch.empty_like(x))
torch.clamp(x, min=0.5, out=torch.empty_like(x, dtype=torch.float32))
adam(aten._fused_adamw_, x, y, z); adam(aten._fused_adam_, x, y, z, maximize=True, weight_decay=0.0)
adam(aten._fused_adamw_, x, y, z, weight_decay=0.0, lr=z[9, 8].float().abs())
x.clone().copy_(y[0]); x.clone().fill_(1); x.clone().zero_()
torch.full_like(x, 0.1); x.new_full((3,), 1); x.new_zeros(2); x.new_ones(())
torch.zeros(3, device=x.device); torch.ones(3, device=x.device); torch.full((2,), 0.1, dtype=x.dtype, device=x.device)
""")

MOVES = listed("""
torch.cat([x, y[:3]]); torch.cat([x[:, 8:], y[:, :0], z[:, :8]], -1); torch.cat([x[:, :3], y.float()], 1)
torch.stack([x, y], 1); torch.stack([x, y], -1); x.t().contiguous(); x[:5, :3].repeat(2, 3, 2)
x.flip(0, 1); x.roll(3, 1); x.roll((-1, 8), (0, 1)); x.tril(2); x.triu(-1)
F.pad(x, (1, 2, -3, 4), value=1); F.pad(x, (4, 8))
aten.slice_backward(x[:, :9], x.shape, 1, -12, -3, 1); aten.slice_backward(x[:, :1], x.shape, 1, 2, 6, 1)
aten.select_backward(x[0], x.shape, 0, -2)
F.embedding(grid, x); x.index_select(1, rows); x.index_select(0, rows.int()); x.gather(1, grid)
x[rows - 9]; x[:, grid]; x[rows[:4], grid]; x.view(4, 4, 4, -1)[rows[:4] % 4, :, grid % 4]
x.clone().index_copy_(0, rows, y[: len(rows)])
""")

# Expressions in `of(*shape)`, which gives finite values, and in the matrices, which have extreme ones.
_ROWS = [
    (1, 576),
    (8, 576),
    (1, 2048),
    (128, 768),
    (512, 256),
    (3, 8192),
    (700, 4096),
    (256, 1),
    (5, 49),
    (300, 7),
    (1, 100),
]
_NORMED = [(128, 768), (1, 64), (9, 4096), (50, 96)]
_IMAGES = ["of(2, 3, 8, 8)", "of(2, 8, 8, 3).permute(0, 3, 1, 2)"]
_STATISTICS = "of(6), of(6).abs() + 0.1"
_LAYOUTS, _ORDERS = ("contiguous_format", "channels_last"), ("", ".permute(0, 3, 1, 2)")
REDUCTIONS = [
    *(f"of{shape}.{name}(-1)" for shape in _ROWS for name in ("sum", "mean")),
    *("of(256, 4).mean()", "of(1, 256).sum()", "of(2, 9, 14, 14).mean((2, 3), keepdim=True)"),
    *(f"F.layer_norm(of({rows}, {n}), ({n},), of({n}), of({n}))" for rows, n in _NORMED),
    *("F.layer_norm(of(33, 8, 40), (8, 40))", "F.layer_norm(of(33, 192), (192,), of(192))"),
    *(f"torch.native_layer_norm(of(200, 768), (768,), None, None, 1e-5)[{part}]" for part in (1, 2)),
    f"F.batch_norm(of(2, 6, 30, 30), {_STATISTICS}, of(6), of(6))",
    f"F.batch_norm(of(2, 30, 30, 6).permute(0, 3, 1, 2), {_STATISTICS}, of(6), of(6))",
    f"F.batch_norm(of(300, 6), {_STATISTICS}, of(6), of(6))",
    f"F.batch_norm(of(2, 6, 300), {_STATISTICS})",
    *("F.max_pool2d(of(2, 3, 15, 16), 3, 2, 1)", "F.max_pool2d(of(3, 15, 16), (2, 3), ceil_mode=True)"),
    "F.max_pool2d(of(2, 3, 15, 16).round(), 2, 1, 1, 2, return_indices=True)[1]",
    *("F.avg_pool2d(of(2, 3, 15, 16), 3, 1, 1)", "F.avg_pool2d(of(2, 3, 15, 16), 3, 2, 1, count_include_pad=False)"),
    *(f"F.max_pool2d(({x}.clamp(min=2) - 2).log(), 2, return_indices=True)[1]" for x in _IMAGES),
    "F.avg_pool2d(of(2, 15, 16, 8).permute(0, 3, 1, 2), 2)",
    *(f"extreme_batch_norm(z, torch.{layout}, {dtype})" for layout in _LAYOUTS for dtype in ("z.dtype", "torch.float")),
    *("x.sum(-1)", "(x * 0).clamp(-1, -0.0).mean(-1)", "F.layer_norm(x, x.shape[1:], y[0], z[0])"),
    *(f"F.{kind}_pool2d(x.view(2, 4, -1, 8){order}, 2)" for kind in ("max", "avg") for order in _ORDERS),
]  # fmt: skip

_EXTREMES = [
    math.nan,
    -math.nan,
    math.inf,
    -math.inf,
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.0,
    1e-40,
    -1e-310,
    3e38,
    1e308,
    2.0**31,
]


def every_kind_of_value(dtype, generator):
    """Three matrices. Each has all values of a 16-bit type, and the first two have every pair of extreme ones."""
    count = 1 << 17
    if dtype is torch.bool:
        return [torch.randint(2, (256, 512), generator=generator).bool() for _ in range(3)]
    limits = None if dtype.is_floating_point else torch.iinfo(dtype)
    extremes = torch.tensor(
        [0, 1, 2, limits.min, limits.max] if limits else _EXTREMES, dtype=torch.float64 if limits is None else dtype
    ).to(dtype)
    matrices = []
    for pairs in (extremes.repeat(len(extremes)), extremes.repeat_interleave(len(extremes)), extremes):
        values = (torch.randn(count, generator=generator, dtype=torch.float64) * 3).to(dtype)
        if dtype.itemsize == 2:
            values[count // 2 :] = torch.randperm(1 << 16, generator=generator).to(torch.int16).view(dtype)
        else:
            size = (count // 2 * dtype.itemsize,)
            values[count // 2 :] = torch.randint(256, size, generator=generator, dtype=torch.uint8).view(dtype)
        values[: len(pairs)] = pairs
        matrices.append(values.view(256, 512))
    return matrices


def tame_values(dtype, generator):
    """PyTorch's CPU kernels treat extreme values in other ways than its CUDA kernels do."""
    if dtype.is_floating_point:
        return [
            (torch.rand(16, 24, generator=generator) * 3 + 0.25).to(dtype) * (-1) ** torch.arange(24).to(dtype)
            for _ in range(3)
        ]
    return [torch.randint(2 if dtype is torch.bool else 6, (16, 24), generator=generator).to(dtype) for _ in range(3)]


def adam(op, weight, gradient, mean, **options):
    """The three tensors that a step changes, as one."""
    state, count = torch.stack([weight, mean, mean * mean]), torch.full((), 7.0, device=weight.device)
    settings = {"lr": 0.3, "beta1": 0.6, "beta2": 0.7, "weight_decay": 0.1, "eps": 1e-8, "maximize": False}
    op([state[0]], [gradient], [state[1]], [state[2]], [], [count], amsgrad=False, **settings | options)
    return state


def extreme_batch_norm(z, layout, dtype):
    """A channel for each combination of statistics, weight and bias, out of the extreme values that `z` starts with."""
    channels = torch.cartesian_prod(z[0, 2:8], z[0, 2:11], z[0, :13], z[0, :13]).t().contiguous().to(dtype)
    image = z[0, :16].view(4, 4).expand(1, channels.shape[1], 4, 4).contiguous(memory_format=layout)
    return F.batch_norm(image, *(each.clone() for each in channels))


def evaluated(texts, **names):
    """The results of those that PyTorch allows for these operands."""
    results, known = {}, {"torch": torch, "F": F, "aten": aten, "math": math}
    known |= {"adam": adam, "extreme_batch_norm": extreme_batch_norm}
    for text in texts:
        try:
            results[text] = eval(text, known, names)
        except (RuntimeError, TypeError):
            continue
    return results
