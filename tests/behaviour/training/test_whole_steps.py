"""The backward pass and the optimizer inside the graphed function."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers.loops import STEPS, compare, falls_back, gradients, replays, whole_step
from helpers.obstacles import refused_read
from helpers.pytorch import trainable
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphreplay as gr


def build(device):
    model = trainable(device, nn.BatchNorm1d(4), nn.Dropout(0.2))
    return model, gr.capturable(torch.optim.AdamW(model.parameters(), 0.01))


@pytest.mark.parametrize("warmup", [0, 1, 2])
@pytest.mark.parametrize("optimize", [True, False])
def test_a_whole_step_leaves_what_eager_does(graphed, device, rand, warmup, optimize):
    def loop(wrap):
        model, optimizer = build(device)
        step, kept = wrap(whole_step(model, optimizer)), []
        for _ in range(STEPS + 2):
            yield step(rand()), model.state_dict(), optimizer.state_dict()
            kept.append(gradients(model))
        yield kept

    replays(graphed, loop, tolerance=0, warmup=warmup, optimize=optimize)


PARTS = ("zero", "forward", "backward", "clip", "update")


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("start", "stop"), [(0, 2), (0, 3), (0, 4), (1, 3), (1, 5), (3, 4), (3, 5), (4, 5), (3, 6)])
def test_any_part_of_a_step(graphed, device, rand, start, stop, set_to_none):
    def loop(wrap):
        model, optimizer = build(device)

        def run(parts, value):
            for part in parts:
                if part == "zero":
                    optimizer.zero_grad(set_to_none)
                elif part == "forward":
                    value = model(value).square().mean()
                elif part == "backward":
                    value.backward()
                    value = value.detach()
                elif part == "clip":
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                else:
                    optimizer.step()
            return value

        parts = (*PARTS, "zero")
        middle = wrap(lambda value: run(parts[start:stop], value))
        for _ in range(STEPS + 4):
            loss = run(PARTS[stop:], middle(run(parts[:start], rand())))
            yield loss, gradients(model), model.state_dict()

    replays(graphed, loop, tolerance=0)


@pytest.mark.parametrize("inside", [True, False])
def test_gradient_accumulation(graphed, device, rand, inside):
    def loop(wrap):
        model, optimizer = build(device)

        def micro_step(x, last):
            model(x).square().mean().backward()
            if last:
                optimizer.step()
                optimizer.zero_grad()

        fast = wrap(micro_step)
        for step in range(48):
            last = step % 4 == 3
            fast(rand(), last and inside)
            yield gradients(model), model.state_dict()
            if last and not inside:
                optimizer.step()
                optimizer.zero_grad()

    assert replays(graphed, loop, tolerance=0).eager_calls <= 12


@pytest.mark.parametrize("period", [2, 3, 5])
def test_a_schedule_that_steps_only_in_some_calls(graphed, device, rand, period):
    def loop(wrap):
        model, optimizer = build(device)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=100)

        def micro_step(x, index):
            model(x).square().mean().backward()
            if (index + 1) % period == 0:
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()

        fast = wrap(micro_step)
        for index in range(60):
            fast(rand(), index)
            yield model.state_dict(), schedule.get_last_lr(), schedule.last_epoch

    assert replays(graphed, loop, tolerance=0).eager_calls <= 15


def test_a_step_that_only_asks_whether_there_are_gradients(graphed, device, rand):
    def loop(wrap):
        model, optimizer = build(device)
        step = whole_step(model, optimizer)
        fast = wrap(lambda x: step(x * (2 if model[0].bias.grad is None else 3)))
        for number in range(4 * STEPS):
            if number % 7 == 6:
                model[0].bias.grad = None
            yield fast(rand()), gradients(model)

    assert replays(graphed, loop, tolerance=0).captures == 2


def test_gradients_are_the_calls_own_beside_other_threads(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        fast = wrap(lambda x: model(x).sum().backward())
        for _ in range(STEPS):
            model.zero_grad()
            fast(rand())
            yield gradients(model)

    with ThreadPoolExecutor(1) as idle:
        idle.submit(int).result()
        assert replays(graphed, loop, tolerance=0).eager_calls == 2


def test_a_loss_that_is_not_detached(graphed, device, rand):
    def loop(wrap):
        model, optimizer = build(device)

        def step(x):
            optimizer.zero_grad()
            scores = model(x)
            loss = scores.square().mean()
            loss.backward()
            optimizer.step()
            return loss, scores.softmax(1)

        fast, losses = wrap(step), []
        for _ in range(STEPS):
            # An earlier loss keeps the gradient accumulators alive, and on the caller's stream.
            losses.append(fast(rand()))
            yield losses
        with pytest.raises(RuntimeError, match="a second time"):
            losses[-1][0].backward()
        yield step(rand())

    replays(graphed, loop, tolerance=0)


def test_a_step_outdates_earlier_history_and_may_store_its_loss(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        optimizer = gr.capturable(torch.optim.RMSprop(model.parameters()))

        def step(x):
            optimizer.zero_grad()
            model.loss = model(x).sum()
            model.loss.backward()
            optimizer.step()

        fast = wrap(step)
        for _ in range(STEPS):
            earlier = model(rand()).sum()
            fast(rand())
            yield model.loss
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                earlier.backward(inputs=[model[0].weight])

    replays(graphed, loop, tolerance=0)


def test_hooks_are_captured_and_guarded(graphed, device, rand):
    def loop(wrap):
        model, optimizer = build(device)
        step, gain = wrap(whole_step(model, optimizer)), [2.0]
        for number in range(5 * STEPS):
            if number == STEPS:
                hook = model[0].weight.register_hook(lambda gradient: gradient * gain[0])
            elif number == 2 * STEPS:
                gain[0] = -1.0
            elif number == 3 * STEPS:
                hook.remove()
            elif number == 4 * STEPS:
                model[4].bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.zero_() is None or None)
            yield step(rand()), gradients(model)

    replays(graphed, loop, tolerance=0)


def test_a_hook_with_effects_runs_on_every_step(graphed, device, rand):
    def loop(wrap):
        (model, optimizer), seen = build(device), []
        model[0].weight.register_hook(lambda gradient: seen.append(gradient.sum()))
        step = wrap(whole_step(model, optimizer))
        for _ in range(STEPS):
            yield step(rand()), seen

    replays(graphed, loop)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_inside_a_step(graphed, device, rand, reentrant):
    def loop(wrap):
        model = trainable(device, nn.BatchNorm1d(4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = wrap(whole_step(model, optimizer, lambda x: checkpoint(model, model(x), use_reentrant=reentrant).sum()))
        for _ in range(STEPS):
            yield step(rand()), model.state_dict()

    replays(graphed, loop)


def test_a_gradient_penalty_and_two_optimizers(graphed, device, rand):
    def loop(wrap):
        maker, critic = trainable(device), trainable(device)
        optimizers = [gr.capturable(torch.optim.RMSprop(each.parameters(), 0.01)) for each in (maker, critic)]

        def step(real):
            fake = maker(torch.randn_like(real))
            mixed = (fake.detach() + real).requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            optimizers[1].zero_grad()
            (critic(fake.detach()).mean() - critic(real).mean() + slope.square().sum()).backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            critic(fake).mean().neg().backward()
            optimizers[0].step()

        fast = wrap(step)
        for _ in range(STEPS):
            fast(rand())
            yield maker.state_dict(), critic.state_dict(), gradients(critic)

    replays(graphed, loop, tolerance=1e-4)


def test_a_graphed_module_inside_a_graphed_step(graphed, device, rand):
    def loop(wrap):
        model, optimizer = build(device)
        step = wrap(lambda x: inner_step(x))
        inner_step = whole_step(wrap(model), optimizer)
        for _ in range(2 * STEPS):
            yield step(rand()), inner_step(rand()), model.state_dict()

    replays(graphed, loop, tolerance=0)


@pytest.mark.parametrize("way", ["argument", "closure"])
def test_history_from_before_the_call(graphed, device, rand, way):
    def loop(wrap):
        model, box = trainable(device), [None]
        fast = wrap((lambda y: y.sum().backward()) if way == "argument" else lambda y: box[0].sum().backward())
        for _ in range(STEPS):
            box[0] = model(rand())
            fast(box[0] if way == "argument" else None)
            yield gradients(model)

    falls_back(graphed, loop, "gradients", "whole forward pass")


def test_a_backward_pass_left_to_the_caller(graphed, device, rand):
    def loop(wrap):
        first, second = trainable(device), trainable(device)
        fast = wrap(lambda x: first(x).sum().backward() or second(x))
        for _ in range(STEPS):
            fast(rand()).sum().backward()
            yield gradients(first), gradients(second)

    falls_back(graphed, loop, "gradients", "Detach")


def test_a_capture_that_fails_after_the_update_leaves_no_effect(graphed, device, rand):
    def loop(wrap):
        model, optimizer = build(device)
        step = whole_step(model, optimizer)
        fast = wrap(lambda x: refused_read(step(x)))
        for _ in range(STEPS):
            yield fast(rand()), gradients(model), model.state_dict(), optimizer.state_dict()

    falls_back(graphed, loop, "host_read")


def test_bf16_autocast(graphed, device, rand):
    def loop(wrap):
        model, optimizer = build(device)
        loss_of = torch.autocast(device, torch.bfloat16)(lambda x: model(x).float().square().mean())
        step = wrap(whole_step(model, optimizer, loss_of))
        for _ in range(STEPS):
            yield step(rand()), model.state_dict()

    replays(graphed, loop, tolerance=0)


def scaled_loop(device, rand, prepare):
    def loop(wrap):
        model = trainable(device)
        optimizer = prepare(torch.optim.AdamW(model.parameters(), 0.01))
        scaler = torch.amp.GradScaler(device, init_scale=64.0, growth_interval=2)

        def step(x, weight):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss * weight).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()

        fast = wrap(step)
        for number in range(2 * STEPS):
            fast(rand(), torch.tensor(1e9 if number % 5 == 2 else 1.0, device=device))
            yield scaler.get_scale(), model.state_dict(), optimizer.state_dict()
        assert optimizer.state_dict()["state"][0]["step"] == 2 * STEPS - 4

    return loop


def test_a_scaler_skips_steps_as_it_does_plainly(graphed, device, rand):
    replays(graphed, scaled_loop(device, rand, gr.capturable), tolerance=0)


def test_a_scaler_with_a_stock_optimizer_names_the_fix(graphed, device, rand):
    loop = scaled_loop(device, rand, lambda optimizer: optimizer)
    # On a GPU the optimizer counts its steps in CPU tensors. If the warm-up skipped its step, a capture finds that.
    report = compare(graphed, loop, fallbacks=[], maybe=["host_read", "cpu_tensor", "capture_failed"])
    assert report.reasons and all("capturable(optimizer)" in reason.fix for reason in report.reasons), report


@pytest.mark.parametrize("validates", [True, False])
def test_a_distribution_of_a_models_results_is_sampled(graphed, device, rand, validates):
    def loop(wrap):
        model = trainable(device)
        act = wrap(lambda x: torch.distributions.Normal(model(x), x.exp(), validate_args=validates).sample())
        for _ in range(STEPS):
            yield act(rand())

    replays(graphed, loop)


def test_check_compares_a_step(device, graphed, rand):
    model, optimizer = build(device)
    report = gr.check(graphed(whole_step(model, optimizer)), [(rand(),), (rand(),)])
    assert report.replays > report.eager_calls
    assert optimizer.state_dict()["state"][0]["step"] == report.replays + report.eager_calls
