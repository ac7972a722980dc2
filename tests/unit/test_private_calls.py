"""Each private PyTorch call does what the adapter relies on. A new PyTorch release fails here first."""

import contextlib

import pytest
import torch
from torch import nn

from graphreplay.frameworks.torch import private, private_settings
from graphreplay.frameworks.torch.ambient import Ambient, obstacle
from graphreplay.frameworks.torch.ops import op_of

aten = torch.ops.aten


def traced(function):
    seen = []

    def handle(op, args, kwargs):
        seen.append(op)
        return op(*args, **kwargs)

    with private.DispatchMode(handle):
        assert private.dispatch_mode_count() == 1
        function()
    assert private.dispatch_mode_count() == 0
    return seen


def test_storages_and_views():
    x = torch.ones(4)
    assert private.storage_id(x[1:]) == private.raw_storage_id(x.untyped_storage()) != private.storage_id(x.clone())
    assert private.is_view(x[1:]) and not private.is_view(x)
    assert private.tensor_address(x) != private.tensor_address(x[1:])


def test_versions_and_batched_copies():
    targets = [torch.zeros(2), torch.zeros(3)]
    before = private.version_of(targets[0])
    private.increment_versions(targets)
    assert private.version_of(targets[0]) == before + 1
    private.copy_all(targets, [torch.ones(2), torch.ones(3)])
    assert all(each.all() for each in targets)


def test_the_mode_sees_ops_unless_told_not_to():
    x = torch.ones(2)

    def hidden():
        with private.untraced():
            x.sin()

    assert traced(x.sin) == [aten.sin.default]
    assert traced(hidden) == []


def test_composite_ops_come_apart():
    x = torch.ones(2, 2)
    assert op_of(aten.matmul.default, "cpu").is_composite and not op_of(aten.mm.default, "cpu").is_composite
    assert traced(lambda: private.decompose(aten.matmul.default, x, x)) == [aten.mm.default]


def test_schemas_and_their_gaps():
    assert op_of(aten.add_.Tensor, "cpu").written == ("self",)
    assert op_of(aten.native_batch_norm.default, "cpu").written == ("running_mean", "running_var")


def test_literals_are_made_on_the_host(device):
    def literal():
        with private.visible_literals():
            torch.tensor(1.0, device=device)

    assert traced(literal) == [aten.lift_fresh.default] + [aten._to_copy.default] * (device == "cuda")


def test_generators_are_recognized_in_an_ops_arguments():
    generator, seen = torch.Generator(), []
    with private.DispatchMode(lambda op, args, kwargs: seen.append(kwargs["generator"]) or op(*args, **kwargs)):
        torch.rand(1, generator=generator)
    assert private.generator_id(seen[0]) == private.generator_id(generator) != private.generator_id(torch.Generator())


def test_the_tensor_matcher(device):
    x, y = torch.ones(2, 3, device=device), torch.ones(2, 3, device=device)
    matches = private.tensor_matcher([x, y])
    assert matches(y, x)
    others = [x, 1, y.double(), y[:1], y.t().contiguous().t(), y.to_sparse(), y.to("meta"), nn.Parameter(y, False)]
    assert not any(matches(x, other) for other in [*others, y.clone().requires_grad_()])
    with torch.inference_mode():
        assert not matches(x, y)


def other_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return "ieee" if value == "tf32" else "tf32"
    return value[::-1] if isinstance(value, list) else (not value[0], True)


@pytest.mark.parametrize("name", private_settings.KERNEL_SETTINGS)
def test_each_setting_is_read_and_restored(device, name):
    ambient, (read, write) = Ambient(device), private_settings.KERNEL_SETTINGS[name]
    before, matches = ambient.read(), ambient.matcher()
    write(other_value(first := read()))
    try:
        assert ambient.read() != before and not matches()
    finally:
        ambient.restore(before)
        if name == "attention priority":  # left alone, since PyTorch changes it too
            write(first)
    assert ambient.read() == before and matches()


def test_the_quick_matcher_sees_modes(device):
    def default_dtype():
        torch.set_default_dtype(torch.float64)
        stack.callback(torch.set_default_dtype, torch.float32)
        return contextlib.nullcontext()

    with torch.autocast(device, torch.bfloat16):
        matches = Ambient(device).matcher()
        modes = [torch.no_grad, torch.inference_mode, default_dtype, lambda: torch.device("meta")]
        modes += [lambda: torch.autocast(device, torch.float16), lambda: torch.autocast(device, enabled=False)]
        for mode in modes:
            assert matches()
            with contextlib.ExitStack() as stack:
                stack.enter_context(mode())
                assert not matches()


def test_modes_and_transforms_are_obstacles():
    found = []
    with torch.device("meta"):
        assert private.function_modes() == ("meta",) and obstacle() is None
    with torch.autograd.forward_ad.dual_level():
        found.append(obstacle())
    torch.vmap(lambda x: found.append(obstacle()) or x)(torch.ones(2))
    traced(lambda: found.append(obstacle()))
    assert [reason.kind for reason in found] == ["ambient"] * 3


def test_module_hooks_live_where_they_are_looked_for():
    module = nn.Tanh()
    assert private.module_call_is_plain(nn.Tanh) and set(vars(module)) >= {*private.MODULE_HOOKS, *private.HOOK_DETAILS}
    with nn.modules.module.register_module_forward_hook(lambda *args: None):
        assert any(private.GLOBAL_HOOKS)
    module.compile(backend="eager")
    assert private.COMPILED_CALL in vars(module)


@pytest.mark.gpu
def test_streams_and_devices():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert private.current_raw_stream(private.current_device()) == stream.cuda_stream
        assert private.current_raw_stream(private.CURRENT_DEVICE) == stream.cuda_stream
        assert not private.is_capturing()
    made = private.quick_empty_strided(torch.device("cuda", 0))((2, 3), (1, 2), torch.int8)
    assert (made.shape, made.stride(), made.dtype, made.is_cuda) == ((2, 3), (1, 2), torch.int8, True)


@pytest.mark.gpu
def test_the_allocators_history_and_pools():
    torch.cuda.init()
    pool, freed = torch.cuda.graph_pool_handle(), private.bytes_freed(0)
    with private.allocator_history():
        private.label_allocations("mine")
        private.begin_allocating_from(0, pool)
        address = torch.empty(100, dtype=torch.uint8, device="cuda").data_ptr()
        private.end_allocating_from(0, pool)
        entries = [each for each in private.history_entries(0) if each["action"] == "alloc"]
    assert [(each["addr"], each["size"], each["user_metadata"]) for each in entries] == [(address, 100, "mine")]
    assert private.bytes_freed(0) >= freed + 100
    assert [each["address"] for each in private.pool_segments(pool)] == [address]
    private.release_pool(0, pool)


def test_inductor_says_what_its_kernels_write():
    from torch._inductor.output_code import CompiledFxGraph

    assert CompiledFxGraph.__call__.__qualname__ == private.INDUCTOR_ENTRY
    assert CompiledFxGraph.__call__.__code__.co_varnames[:2] == ("self", "inputs")
    assert "mutated_input_idxs" in CompiledFxGraph.__annotations__
