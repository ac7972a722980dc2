"""Generated programs with views, broadcasts, aliases and empty tensors. Their arithmetic is exact."""

import functools
import os
import random

import pytest
import torch
import torch.nn.functional as F

from fusion.running import Compiled
from graphreplay.frameworks.torch.fusion.selection import approximate, likeliest
from graphreplay.frameworks.torch.rewrites import approximated_ops
from graphreplay.passes.fusion import kernels

SEEDS = range(int(os.environ.get("GRAPHREPLAY_FUSION_SEEDS", "24")))
DTYPES = [torch.float32, torch.float32, torch.float16, torch.int64, torch.int32]


def a_view(rng, x):
    if not x.dim():
        return x[None]
    axis = rng.randrange(x.dim())
    size = x.shape[axis]
    start = rng.choice([0, 0, 1, 2, 4]) % max(size, 1)
    return rng.choice([
        lambda: x,
        lambda: x.transpose(axis, -1),
        lambda: x.narrow(axis, start, rng.randint(rng.random() < 0.9 and size > 0, size - start)),
        lambda: x.narrow(axis, start, (size - start) // 2),
        lambda: x[(slice(None),) * axis + (slice(start, None, 2),)],
        lambda: x.select(axis, start) if size else x,
        lambda: x.unsqueeze(axis) if x.dim() < 4 else x,
        lambda: x.flatten(),
        lambda: x.unflatten(axis, (2, -1)) if size and size % 2 == 0 and x.dim() < 4 else x,
        lambda: x.diagonal() if x.dim() > 1 else x,
    ])()  # fmt: skip


def one_like(rng, x, values):
    """A view of some value, often of the same one, that can be broadcast to it."""
    for other in [x] * (rng.random() < 0.3) + rng.sample(values, len(values)):
        other = a_view(rng, other) if rng.random() < 0.5 else other
        if 0 < other.dim() <= x.dim() and other.numel():
            for axis in range(-other.dim(), 0):
                size = x.shape[axis] if other.shape[axis] >= x.shape[axis] else 1
                other = other.narrow(axis, rng.choice([0, other.shape[axis] - size]), size)
            return other
    return x


def a_step(rng, x, y, indices):
    """Returns a new tensor, or writes to `x`."""
    axis, same = rng.randrange(x.dim()) if x.dim() else None, y.to(x.dtype)
    # PyTorch's own result is undefined where an operand overlaps the target.
    apart = same.clone() if same.untyped_storage().data_ptr() == x.untyped_storage().data_ptr() else same
    steps = [
        lambda: x + y,
        lambda: (x * y).clamp(-9, 9),
        lambda: torch.where(x > y, x, same),
        lambda: x.to(rng.choice(DTYPES)),
        lambda: (-x).contiguous(),
        lambda: x.add_(apart).clamp_(-20, 20),
        lambda: x.copy_(apart),
        lambda: x.neg_(),
        lambda: x.fill_(rng.randrange(3)),
        lambda: torch.zeros_like(x),
    ]
    if axis is not None:
        steps += [
            lambda: torch.cat([x, same.expand_as(x)], axis),
            lambda: F.pad(x, (rng.choice([0, 1, 4]), rng.choice([0, 2, 4]))),
            lambda: x.flip(axis),
            lambda: x.roll(rng.choice([1, -1, 4]), axis),
            lambda: x.sort(axis).values,
            lambda: (x - x.float().contiguous().sum(-1, keepdim=True).to(x.dtype)).clamp(-9, 9),
        ]
    if axis is not None and x.numel():
        steps += [
            lambda: x.index_select(axis, indices % x.shape[axis]),
            lambda: x.index_copy_(axis, indices[:1] % x.shape[axis], apart.expand_as(x).narrow(axis, 0, 1)),
        ]
    return rng.choice(steps)()


def a_product(rng, x, values):
    """Of any two values that have the elements for one, the same or overlapping ones too."""
    usable = [each for each in (x, *values) if each.numel() and each.numel() % 8 == 0]
    x, y = usable[0] if usable[0].is_floating_point() else usable[0].half(), rng.choice(usable)
    left, right = x.reshape(-1, 8)[:20], y.to(x.dtype).reshape(-1, 8)[:24].t()
    result = left @ right if rng.random() < 0.5 else torch.addmm(right[0], left, right)
    return rng.choice([result.clamp_, result.clamp])(-9, 9)


def program(seed, share_of_products=0):
    def function(indices, *given):
        rng, values = random.Random(seed), list(given)
        for _ in range(60):
            x = rng.choice(values[-4:] if rng.random() < 0.7 else values)
            for _ in range(rng.choice([0, 0, 1, 1, 2])):
                x = a_view(rng, x)
            if share_of_products and rng.random() < share_of_products:
                values.append(a_product(rng, x, values))
            elif (result := a_step(rng, x, one_like(rng, x, values), indices)).numel() <= 4096:
                values.append(result)
        return rng.sample(values, 8)

    return function


@pytest.mark.parametrize(("seed", "is_fast"), [*((x, False) for x in SEEDS), *((x, True) for x in SEEDS[::3])])
def test_a_generated_program_gives_the_plain_results_and_writes(seed, is_fast, device, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(kernels, "_PACKED_SIZE", 4)
        monkeypatch.setattr(kernels, "_PACKED_ROW", 4)
    generator = torch.Generator().manual_seed(seed)
    shapes = [(8, 8), (2, 4, 16), (3, 5), (16,)]
    tensors = [
        torch.randint(-4, 5, shape, generator=generator).to(dtype) for shape, dtype in zip(shapes, DTYPES, strict=False)
    ]
    indices = torch.randint(100, (4,), generator=generator)
    rewrite = functools.partial(approximate, choose=likeliest if is_fast else lambda options: [x[0] for x in options])
    compiled = Compiled(program(seed, 0.5 * is_fast), *(x.to(device) for x in (indices, *tensors)), rewrite=rewrite)
    assert bool(approximated_ops(compiled.program)) == is_fast
    assert max(len(group.ops) for group in compiled.groups) > 1
    for got, expected in zip(compiled.run(), compiled.expected, strict=True):
        assert torch.equal(got, expected), compiled.program


def reshuffled(x, rounds=20):
    for _ in range(rounds):
        x = x.view(7, -1).t().reshape(-1) * -1
    return x


def parts_scaled(x):
    torch._foreach_mul_(parts := list(x.split(100)), 2)
    for number in range(12):
        torch._foreach_add_(parts[number % 2 :], number)
    return x


AWKWARD = {
    "a flip of a roll": lambda x: (x * 2).roll(1, 0).flip(0),
    "a flip of a product": lambda x: (x[:300, None] + x[:350]).view(-1).flip(0),
    "a flip of a row that is reduced": lambda x: (x[:4096].view(8, -1) - x[:4096].view(8, -1).sum(1, True)).flip(1),
    "transposes in a row": lambda x: reshuffled(x[:210]),
    "many parts of one buffer": lambda x: parts_scaled(x[:6000]),
    "sums of many lengths": lambda x: torch.stack([x[: 2048 + 4 * n].double().sum() for n in range(30)]),
    "a total of many sums": lambda x: sum(x.double()[: 2048 + 4 * n].sum() for n in range(16)),
    "a scatter of what was gathered": lambda x: x.index_copy_(0, at := x[:600].long().abs(), x[at] + 1),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_program_gives_the_plain_result_with_little_code(name, device):
    compiled = Compiled(lambda x: [AWKWARD[name](x)], torch.randint(-9, 9, (105_000,), device=device).float())
    assert all(map(torch.equal, compiled.run(), compiled.expected))
    assert 0 < max(len(each.code) for each in compiled.kernels) < 50_000


@pytest.mark.parametrize("function", [lambda x: [(x * 2).relu()], lambda x: [x - (x * 2).sum(1, True)]])
def test_batch_sizes_share_their_kernels(function, device):
    programs = [Compiled(function, torch.randint(-9, 9, (rows, 512), device=device).float()) for rows in (24, 40)]
    for compiled in programs:
        assert all(map(torch.equal, compiled.run(), compiled.expected))
    (first,), (second,) = (compiled.kernels for compiled in programs)
    assert first.code == second.code and first.blocks < second.blocks
