"""Grad mode, inference mode, autocast and PyTorch's global settings."""

import contextlib

import pytest
import torch
from helpers import CALLS, assert_same, falls_back
from helpers.pytorch import network, trainable
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode


def model_as_state(device):
    model = trainable(device)
    return model, model


@contextlib.contextmanager
def setting(read, write, value):
    old = read()
    write(value)
    try:
        yield
    finally:
        write(old)


def attribute(holder, name):
    def read():
        return getattr(holder, name)

    return read, lambda: setting(read, lambda value: setattr(holder, name, value), not read())


def accessors(read, write, value):
    return read, lambda: setting(read, write, value)


SETTINGS = {
    "grad mode": (torch.is_grad_enabled, torch.no_grad),
    "inference mode": (torch.is_inference_mode_enabled, torch.inference_mode),
    "default dtype": accessors(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "determinism": accessors(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
    "matmul precision": accessors(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
    "TF32 in matmuls": attribute(torch.backends.cuda.matmul, "allow_tf32"),
    "TF32 in cuDNN": attribute(torch.backends.cudnn, "allow_tf32"),
    "cuDNN enabled": attribute(torch.backends.cudnn, "enabled"),
    "cuDNN benchmark": attribute(torch.backends.cudnn, "benchmark"),
    "cuDNN deterministic": attribute(torch.backends.cudnn, "deterministic"),
    "attention backend": (torch.backends.cuda.flash_sdp_enabled, lambda: sdpa_kernel(SDPBackend.MATH)),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_has_its_own_graph(pair, name):
    read, changed = SETTINGS[name]
    with changed():
        pass  # PyTorch tells a precision that was never set from one that was set to the default.
    both = pair(lambda x: (x + torch.ones(4, device=x.device), read()))
    for calls in (CALLS, 2):
        (_, before), _ = both.replays(calls=calls)
        with changed():
            (_, after), _ = both.replays(calls=calls)
        assert before != after
    assert both.report.captures == 2


@pytest.mark.parametrize("modes", [(torch.no_grad, torch.inference_mode), (torch.inference_mode, torch.no_grad)])
def test_a_trainable_model_replays_without_gradients(twins, device, modes):
    both = twins(lambda: model_as_state(device))
    for mode in modes * 2:
        with mode():
            both.replays()
    assert both.report.captures == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mode_entered_by_the_body(twins, device, mode):
    twins(lambda: (mode()(trainable(device).forward), None)).replays()
    assert torch.is_grad_enabled()


def test_inference_tensors_as_arguments_outside_inference_mode(pair, rand):
    both = pair(lambda x: x * 2)
    both.replays()
    both.replays(lambda: (torch.inference_mode()(lambda: rand().clone())(),))


def test_an_argument_that_comes_to_need_gradients(pair, rand):
    both = pair(lambda x: x.square().sum())
    both.replays()
    for _ in range(CALLS):
        x = rand().requires_grad_()
        both.fast(x).backward()
        assert_same(x.grad, 2 * x.detach())
    assert both.report.graphs[1].backward_replays == CALLS - 2


def test_a_parameter_unfrozen_after_capture(twins, device):
    both = twins(lambda: (model := network(device), model))
    both.replays()
    both.change(lambda model: model[0].bias.requires_grad_())
    assert both.replays()[0].requires_grad


def test_a_backward_pass_in_the_body_takes_effect_once(twins, device):
    def build():
        model = trainable(device)

        def step(x):
            model(x).sum().backward()
            return model[0].weight.grad.clone()

        return step, model

    twins(build).replays()


def test_autocast_and_its_dtype(twins, device):
    both = twins(lambda: (network(device), None))
    for dtype in (torch.bfloat16, torch.float32, torch.float16, torch.bfloat16):
        with torch.autocast(device, dtype) if dtype != torch.float32 else contextlib.nullcontext():
            result, _ = both.replays()
        assert result.dtype == dtype
    assert both.report.captures == 3


def test_autocasts_cached_weights_do_not_go_stale(twins, device):
    both = twins(lambda: model_as_state(device))
    for _ in range(3):
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            both.replays()
        both.change(lambda model: model[2].weight.detach().neg_())
    assert both.report.captures == 1


def test_autocast_entered_by_the_body(twins, device):
    def build():
        model = trainable(device)
        return torch.autocast(device, torch.bfloat16)(model.forward), model

    with torch.no_grad():
        twins(build).follows(lambda model: model[2].weight.neg_())


def test_attention_under_each_backend(pair, rand):
    both = pair(lambda q: nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True), tolerance=1e-4)
    both.replays(lambda: (rand(1, 2, 8, 16),))
    with sdpa_kernel(SDPBackend.MATH):
        both.replays(lambda: (rand(1, 2, 8, 16),))
    assert both.report.captures == 2


def test_the_default_device(pair, device, rand):
    both, x = pair(lambda x: x + torch.ones(4)), rand()
    with torch.device(device):
        for _ in range(CALLS):
            assert_same(both.fast(x.add_(1)), x + 1)
    assert both.report.replays == CALLS - 2


def test_a_setting_left_changed_by_the_body(graphed, rand):
    def switch_off(x):
        torch.set_grad_enabled(False)
        return x + 1

    fast = graphed(switch_off)
    with falls_back(fast, "ambient", blamed=False):
        for _ in range(CALLS):
            with torch.enable_grad():
                fast(rand())
                assert not torch.is_grad_enabled()


def test_a_callers_dispatch_mode_sees_every_op(pair, rand):
    class Count(TorchDispatchMode):
        sines = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.sines += function is torch.ops.aten.sin.default
            return function(*args, **(kwargs or {}))

    both, x = pair(lambda x: x.sin()), rand()
    both.replays()
    with falls_back(both.fast, "ambient"), Count() as count:
        for _ in range(CALLS):
            both.fast(x)  # blamed
    assert count.sines == CALLS


@pytest.mark.falls_back("ambient")
@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_under_a_function_transform(pair, rand, transform):
    both = pair(lambda x: x.sin().sum())
    both.replays(lambda: (rand(4),))
    both.replays()
    for _ in range(CALLS):
        x = rand()
        assert_same(transform(both.fast)(x), transform(both.plain)(x))


@pytest.mark.parametrize("optimize", [False, True])
def test_a_default_dtype_that_the_call_changes_for_a_while(pair, optimize):
    def step(x):
        torch.set_default_dtype(torch.float64)
        constant, changing = torch.arange(x.shape[-1], device=x.device) / 7, (x * 100).long() / 7
        torch.set_default_dtype(torch.float32)
        return constant + x, changing

    pair(step, optimize=optimize, tolerance=0).replays()
    assert torch.get_default_dtype() is torch.float32
