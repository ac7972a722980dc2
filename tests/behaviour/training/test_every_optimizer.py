"""`capturable` on each optimizer in `torch.optim`, against the stock one."""

import copy
import gc
import io
import pickle
import weakref
from functools import partial

import pytest
import torch
from helpers import assert_same
from helpers.loops import STEPS, replays, unwrapped, whole_step
from helpers.outcomes import expect_fallbacks
from helpers.pytorch import trainable
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import graphreplay as gr
from graphreplay.frameworks.torch.training import stepping

# Each with options that are not its defaults.
OPTIONS = {
    "SGD": {"momentum": 0.8, "dampening": 0.3},
    "RMSprop": {"momentum": 0.5, "centered": True, "alpha": 0.9, "eps": 1e-3},
    "Adam": {"amsgrad": True, "betas": (0.8, 0.7), "eps": 1e-3},
    "AdamW": {"betas": (0.8, 0.9)},
    "NAdam": {"decoupled_weight_decay": True, "momentum_decay": 0.1, "eps": 1e-3},
    "RAdam": {"decoupled_weight_decay": True, "betas": (0.8, 0.9), "eps": 1e-3},
    "Adamax": {"betas": (0.8, 0.9), "eps": 1e-3},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1, "eps": 1e-3},
    "Adadelta": {"rho": 0.5, "eps": 1e-3},
    "ASGD": {"lambd": 0.5, "alpha": 0.5, "t0": 3},
    "Rprop": {"etas": (0.4, 1.5), "step_sizes": (0.005, 0.03)},
    "Adafactor": {"beta2_decay": -0.5, "eps": (1e-4, 0.3), "d": 1.1},
    "Muon": {"nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 2},
}
WITH_MOMENTUM = ["SGD", "RMSprop", "Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Muon"]
CYCLES = {
    "one cycle": partial(schedules.OneCycleLR, max_lr=0.05, total_steps=40, base_momentum=0.5),
    "cyclic": partial(schedules.CyclicLR, base_lr=0.005, max_lr=0.05, step_size_up=4, base_momentum=0.5),
}
cosine = partial(schedules.CosineAnnealingLR, T_max=40)


def make(name, model, **options):
    matrices, vectors = ([each for each in model.parameters() if (each.dim() == 2) == keep] for keep in (True, False))
    groups = [matrices, vectors]
    if name == "Muon":
        # Each iteration triples the rounding errors of a small model's nearly singular gradients.
        groups, options = [matrices[:1], matrices[1:]], {"ns_steps": 1} | options
    return getattr(optim, name)([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], lr=0.01, **options)


def schedule_for(name):
    return CYCLES["one cycle"] if name in WITH_MOMENTUM else cosine


def tolerance_for(name):
    """Muon orthogonalizes in bfloat16, where a last bit of its input can become a percent of the step."""
    return 5e-3 if name == "Muon" else 1e-4


def noise_like(weight):
    return torch.randn(weight.shape).to(weight)


def settings(optimizer):
    return [[group.get(key) for key in ("lr", "momentum", "betas")] for group in optimizer.param_groups]


def training(
    device, rand, name, schedule, is_stock=lambda wrap: wrap is unwrapped, is_scheduled_first=False, **options
):
    def loop(wrap):
        model = trainable(device)
        optimizer = make(name, model, **options)
        scheduler = schedule(optimizer) if is_scheduled_first else None
        if not is_stock(wrap):
            gr.capturable(optimizer)
        scheduler, step = scheduler or schedule(optimizer), wrap(whole_step(model, optimizer))
        for _ in range(STEPS + 4):
            yield step(rand()), model.state_dict(), settings(optimizer)
            scheduler.step()

    return loop


def test_every_optimizer_is_covered_or_says_what_to_do():
    names = {name for name, each in vars(optim).items() if isinstance(each, type) and issubclass(each, optim.Optimizer)}
    assert names - set(OPTIONS) == {"Optimizer", "LBFGS", "SparseAdam"}


@pytest.mark.parametrize("name", OPTIONS)
def test_one_graph_trains_as_the_stock_optimizer_does(graphed, device, rand, name):
    report = replays(graphed, training(device, rand, name, cosine), tolerance_for(name))
    assert (report.captures, report.eager_calls) == (1, 2), report


@pytest.mark.parametrize("name", WITH_MOMENTUM)
@pytest.mark.parametrize("cycle", CYCLES)
def test_cycled_momentum_needs_no_new_graph(graphed, device, rand, name, cycle):
    loop = training(device, rand, name, CYCLES[cycle], is_scheduled_first=cycle == "cyclic")
    report = replays(graphed, loop, tolerance_for(name))
    assert (report.captures, report.eager_calls) == (1, 2), report


@pytest.mark.parametrize("name", OPTIONS)
def test_replays_give_the_bits_of_eager_steps(graphed, device, rand, name):
    loop = training(device, rand, name, schedule_for(name), is_stock=lambda wrap: False, **OPTIONS[name])
    assert replays(graphed, loop, tolerance=0).captures == 1


def variants():
    for name, options in OPTIONS.items():
        decay = {} if name == "Rprop" else {"weight_decay": 0.3}
        yield pytest.param(name, options | decay, id=name)
        if name != "Muon":
            yield pytest.param(name, {"maximize": True, "foreach": True} | decay, id=f"{name}-maximize")
            yield pytest.param(name, {"foreach": False}, id=f"{name}-single")
    yield pytest.param("SGD", {"momentum": 0.9, "nesterov": True}, id="SGD-nesterov")


@pytest.mark.parametrize(("name", "options"), list(variants()))
def test_options_and_checkpoints_are_the_stock_ones(device, name, options, monkeypatch):
    """With given gradients, of which some are missing, so that the parameters' step counts differ."""
    monkeypatch.setattr(stepping, "_BATCH_ELEMENTS", 20)
    runs = []
    for prepare in (gr.capturable, unwrapped):
        torch.manual_seed(0)
        shapes = [(3, 5), (5, 3), (2, 2)] + [(4,), (), (2, 3, 4)] * (name != "Muon")
        weights = nn.ParameterList(torch.randn(shape).to(device) for shape in shapes)
        optimizer = prepare(make(name, weights, **options))
        scheduler = schedule_for(name)(optimizer)
        for number in range(STEPS):
            for index, weight in enumerate(weights):
                weight.grad = None if index == number % 4 == 1 or number < index - 1 else noise_like(weight)
            optimizer.step()
            scheduler.step()
        runs.append((weights.state_dict(), optimizer.state_dict()))
    assert runs[0][1]["param_groups"] == runs[1][1]["param_groups"]
    tolerance = tolerance_for(name) / 5
    torch.testing.assert_close(*((run[0], run[1]["state"]) for run in runs), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", OPTIONS)
def test_parameters_of_several_dtypes(device, name):
    runs = []
    for prepare in (gr.capturable, unwrapped):
        torch.manual_seed(0)
        dtypes = torch.float64, torch.bfloat16, torch.float32
        weights = [torch.randn(3, 4).to(device, dtype) / 8 for dtype in dtypes]
        optimizer = prepare(getattr(optim, name)(weights, lr=0.01))
        scheduler = schedule_for(name)(optimizer)
        for _ in range(STEPS):
            for weight in weights:
                weight.grad = noise_like(weight)
            optimizer.step()
            scheduler.step()
        runs.append(weights)
    for ours, stock in zip(*runs, strict=True):
        assert_same(ours, stock, tolerance=2e-2 if ours.dtype is torch.bfloat16 else tolerance_for(name))


def through_a_state_dict(name, parts, prepare):
    model, optimizer, scheduler = parts
    torch.save([optimizer.state_dict(), scheduler.state_dict()], file := io.BytesIO())
    optimizer = prepare(make(name, model))
    scheduler = schedule_for(name)(optimizer)
    file.seek(0)
    for part, saved in zip((optimizer, scheduler), torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(saved)
    return model, optimizer, scheduler


@pytest.mark.parametrize("name", OPTIONS)
def test_a_run_passes_between_stock_and_capturable(graphed, device, rand, name):
    changes = [  # each with whether it leaves a capturable optimizer
        (lambda parts: parts, False),
        (lambda parts: (parts[0], gr.capturable(parts[1]), parts[2]), True),
        (lambda parts: pickle.loads(pickle.dumps(parts)), True),
        (copy.deepcopy, True),
        (lambda parts: through_a_state_dict(name, parts, unwrapped), False),
        (lambda parts: through_a_state_dict(name, parts, gr.capturable), True),
    ]
    model = trainable(device)
    stock, parts = (
        (each, optimizer := make(name, each), schedule_for(name)(optimizer)) for each in (copy.deepcopy(model), model)
    )
    for change, is_capturable in changes:
        parts = change(parts)
        step = (graphed if is_capturable else unwrapped)(whole_step(*parts[:2]))
        for _ in range(6):
            assert_same(step(x := rand()), whole_step(*stock[:2])(x), tolerance=tolerance_for(name))
            parts[2].step(), stock[2].step()
        assert_same(parts[0], stock[0], tolerance=2 * tolerance_for(name))
        assert parts[1].state_dict()["param_groups"] == stock[1].state_dict()["param_groups"]
        assert not is_capturable or gr.report(step).replays >= 3, gr.report(step)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_scaler_skips_steps_inside_the_graph(graphed, device, rand, name):
    def loop(wrap):
        model, scaler = trainable(device), torch.amp.GradScaler(device, 64.0, growth_interval=3)
        optimizer = make(name, model, **OPTIONS[name])
        scheduler = schedule_for(name)(optimizer if wrap is unwrapped else gr.capturable(optimizer))

        def step(x, gain):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean() * gain).backward()
            scaler.step(optimizer)
            scaler.update()

        fast = wrap(step)
        for number in range(STEPS + 4):
            # The first step, which is skipped, comes before the graphed ones.
            (fast if number else step)(rand(), torch.tensor(torch.inf if number in (0, 8) else 1.0, device=device))
            optimizer._opt_called = True  # or the scheduler warns that the stock optimizer was not stepped
            scheduler.step()
            yield model.state_dict(), scaler.get_scale()

    assert replays(graphed, loop, tolerance_for(name)).captures == 1


@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
def test_momentum_assigned_by_hand_and_switched_off(graphed, device, rand, name):
    def loop(wrap):
        model = trainable(device)
        optimizer = make(name, model, momentum=0.5)
        step = wrap(whole_step(model, optimizer if wrap is unwrapped else gr.capturable(optimizer)))
        for number in range(3 * STEPS):
            yield step(rand()), model.state_dict(), settings(optimizer)
            optimizer.param_groups[0]["momentum"] = 0 if number // STEPS == 1 else 0.4 + number / 100

    replays(graphed, loop, tolerance=1e-4)


def test_reading_the_momentum_inside_is_never_stale(graphed, device, rand):
    def loop(wrap):
        (group,) = gr.capturable(optim.NAdam(trainable(device).parameters())).param_groups
        fast = wrap(lambda x: x * group["betas"][0])
        for number in range(STEPS):
            group["betas"] = 1 / (2 + number), 0.999
            yield fast(rand())

    assert replays(graphed, loop, tolerance=0).captures == 1


def test_a_new_second_beta_is_not_missed(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        optimizer = make("NAdam", model)
        step = wrap(whole_step(model, optimizer if wrap is unwrapped else gr.capturable(optimizer)))
        for number in range(2 * STEPS):
            optimizer.param_groups[0]["betas"] = 0.9 - number / 100, 0.99 if number < STEPS else 0.5
            yield step(rand()), model.state_dict()

    assert replays(graphed, loop, tolerance=1e-4).captures == 2


def test_the_fused_kernel_is_kept_until_the_momentum_changes(device, rand, monkeypatch):
    model, launches, fused = trainable(device), [], torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *args, **kwargs: launches.append(fused(*args, **kwargs)))
    optimizer = gr.capturable(optim.AdamW(model.parameters()))
    for beta in (0.9, 0.9, 0.8):
        optimizer.param_groups[0]["betas"] = beta, 0.999
        whole_step(model, optimizer)(rand())
    assert len(launches) == 2


def test_a_closure_and_hooks_run_around_the_update(device):
    weight, seen = torch.ones(1, device=device, requires_grad=True), []
    optimizer = gr.capturable(optim.Adagrad([weight], 0.5))
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight.item()))
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.item()))
    assert optimizer.step(lambda: weight.sum().backward() or "loss") == "loss"
    assert seen == [1, 0.5]


def test_a_subclass_keeps_its_own_arithmetic(device):
    class Plainer(optim.Adamax):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                self._init_group(group, weights := [], gradients := [], [], [], [])
                weights[0].sub_(gradients[0], alpha=group["lr"] * group["betas"][0])

    weight, scaler = torch.ones(1, device=device, requires_grad=True), torch.amp.GradScaler(device, 4.0)
    optimizer = gr.capturable(Plainer([weight], 0.5))
    optimizer.param_groups[0]["betas"] = 0.25, 0.999
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert weight.item() == 0.875


def test_another_optimizer_on_the_same_groups_gets_the_current_momentum(device):
    weight = torch.zeros(1, device=device)
    first, weight.grad = gr.capturable(optim.SGD([weight], 1.0, momentum=0.5)), torch.ones_like(weight)
    first.param_groups[0]["momentum"] = 0.25
    first.step()
    second = optim.SGD(first.param_groups)
    second.step(), second.step()
    assert weight.item() == -3.25


def test_dropping_the_optimizer_frees_it_at_once():
    optimizer = gr.capturable(make("NAdam", trainable("cpu")))
    reference = weakref.ref(optimizer)
    gc.disable()
    try:
        del optimizer
        assert reference() is None
    finally:
        gc.enable()


def advice_for(fast, run):
    """Which kind of reason comes first depends on the backend."""
    with expect_fallbacks(maybe=["host_read", "cpu_tensor", "capture_failed", "changing_state", "unsupported_tensor"]):
        run()
    assert gr.report(fast).reasons, gr.report(fast)
    return [reason.fix for reason in gr.report(fast).reasons]


@pytest.mark.parametrize(
    ("name", "changing"),
    [*((name, "lr") for name in OPTIONS), ("SGD", "momentum"), ("Muon", "momentum"), ("Adam", "betas")],
)
def test_a_stock_optimizer_replays_or_its_advice_works(graphed, device, rand, name, changing):
    model = trainable(device)
    optimizer, twin = make(name, model), copy.deepcopy(model)
    stock, fast = make(name, twin), graphed(whole_step(model, optimizer))

    def run(fast):
        for number in range(STEPS + 4):
            value = 0.5 + number / 100
            for group in (*optimizer.param_groups, *stock.param_groups):
                group[changing] = {"lr": value / 50, "momentum": value, "betas": (value, 0.999)}[changing]
            assert_same(fast(x := rand()), whole_step(twin, stock)(x), tolerance=tolerance_for(name))

    # The others count their steps in CPU tensors.
    if name not in ("SGD", "Muon"):
        assert all("capturable(optimizer)" in fix for fix in advice_for(fast, partial(run, fast)))
    else:
        run(fast)
        assert gr.report(fast).replays >= STEPS - 2 and not gr.report(fast).reasons
    run(fast := graphed(whole_step(model, gr.capturable(optimizer))))
    assert gr.report(fast).replays >= STEPS and not gr.report(fast).reasons


def test_a_scaler_replays_in_pieces_until_its_optimizer_is_capturable(graphed, device, rand):
    model, scaler = trainable(device), torch.amp.GradScaler(device, 4.0)
    optimizer = make("Muon", model)

    def step(x):
        model.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    for prepare in (unwrapped, gr.capturable):
        prepare(optimizer)
        fast = graphed(step)
        for _ in range(STEPS):
            fast(rand())
        report = gr.report(fast)
        assert report.replays >= STEPS - 3 and not report.reasons, report
        assert ("pieces" in str(report)) == (prepare is unwrapped), report


def test_the_advice_for_sparse_adam_works(graphed, device):
    def start(is_sparse, prepare):
        table = nn.Embedding(5, 3, sparse=is_sparse).to(device)
        optimizer = prepare(table.parameters())
        fast = graphed(lambda rows: (optimizer.zero_grad(), table(rows).sum().backward(), optimizer.step()))
        return fast, lambda: [fast(torch.randint(5, (3,)).to(device)) for _ in range(STEPS)]

    assert all("dense" in fix for fix in advice_for(*start(True, optim.SparseAdam)))
    fast, run = start(False, lambda weights: gr.capturable(optim.Adam(weights)))
    run()
    assert gr.report(fast).replays == STEPS - 2


def test_the_advice_for_lbfgs_works(graphed, device, rand):
    def start():
        torch.manual_seed(0)
        model = trainable(device)

        def closure(x):
            model.zero_grad()
            loss = (model(x) - x).square().mean()
            loss.backward()
            return loss.detach()

        return model, optim.LBFGS(model.parameters(), 0.1, max_iter=2), closure

    batches, (stock, optimizer, closure) = [rand() for _ in range(STEPS)], start()
    whole = graphed(lambda x: optimizer.step(partial(closure, x)))
    assert any("graph its closure" in fix for fix in advice_for(whole, lambda: [whole(x) for x in batches]))
    model, optimizer, closure = start()
    fast = graphed(closure)
    for x in batches:
        optimizer.step(partial(fast, x))
    assert_same(model, stock, tolerance=1e-4)
    assert gr.report(fast).replays >= STEPS and not gr.report(fast).reasons
