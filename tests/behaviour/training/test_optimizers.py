"""`capturable`, schedulers and checkpoints."""

import copy
import functools
import io

import numpy as np
import pytest
import torch
from helpers.loops import STEPS, replays, unwrapped, whole_step
from helpers.pytorch import trainable
from torch import optim
from torch.optim import lr_scheduler as schedules

import graphreplay as gr

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1),
    "SGD with momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "Adam": functools.partial(optim.Adam, lr=0.01, amsgrad=True, foreach=True),
    "AdamW": functools.partial(optim.AdamW, lr=0.01),
    "RMSprop": functools.partial(optim.RMSprop, lr=0.01),
    "RMSprop with momentum": functools.partial(optim.RMSprop, lr=0.01, momentum=0.5, centered=True),
}


class Assigning:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        for group in self.optimizer.param_groups:
            group["lr"] *= 0.9


SCHEDULES = {
    "assigned": Assigning,
    "step": lambda o: schedules.StepLR(o, 3, 0.5),
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 20),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 4),
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step)),
    "sequence": lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.ExponentialLR(o, 0.9)], [5]),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.05, 99, cycle_momentum=False),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, patience=2),
}


def as_ours(wrap, optimizer):
    """The eager run keeps the stock optimizer."""
    return optimizer if wrap is unwrapped else gr.capturable(optimizer)


def scheduled(device, rand, make, schedule, prepare=gr.capturable, steps=STEPS + 4):
    def loop(wrap):
        model = trainable(device)
        optimizer = prepare(make([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]))
        scheduler, step = schedule(optimizer), wrap(whole_step(model, optimizer))
        for _ in range(steps):
            yield step(rand()), model.state_dict(), [group["lr"] for group in optimizer.param_groups]
            scheduler.step(*[1.0] * isinstance(scheduler, schedules.ReduceLROnPlateau))

    return loop


@pytest.mark.parametrize(
    ("name", "schedule"), [*((each, "cosine") for each in OPTIMIZERS), *(("AdamW", each) for each in SCHEDULES)]
)
def test_a_new_rate_needs_no_new_graph(graphed, device, rand, name, schedule):
    report = replays(graphed, scheduled(device, rand, OPTIMIZERS[name], SCHEDULES[schedule]), tolerance=0)
    assert (report.captures, report.eager_calls) == (1, 2), report


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_trains_as_the_stock_optimizer_does(graphed, device, rand, name):
    def loop(wrap):
        prepare = (lambda optimizer: optimizer) if wrap is unwrapped else gr.capturable
        return scheduled(device, rand, OPTIMIZERS[name], SCHEDULES["cosine"], prepare)(wrap)

    replays(graphed, loop, tolerance=1e-4)


@pytest.mark.parametrize("read", [lambda group: group["lr"], lambda group: dict(group)["lr"]])
def test_reading_the_rate_inside_is_never_stale(graphed, device, rand, read):
    def loop(wrap):
        optimizer = gr.capturable(optim.SGD(trainable(device).parameters(), 0.1))
        fast = wrap(lambda x: x * read(optimizer.param_groups[0]))
        for _ in range(STEPS):
            yield fast(rand())
            optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] / 2)

    assert replays(graphed, loop, tolerance=0).captures == 1


def test_a_scheduler_stepped_inside_replays(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        optimizer = gr.capturable(optim.SGD(model.parameters(), 0.1))
        step, scheduler = whole_step(model, optimizer), schedules.StepLR(optimizer, 2)
        fast = wrap(lambda x: (step(x), scheduler.step()))
        for _ in range(2 * STEPS):
            yield fast(rand()), model.state_dict(), optimizer.param_groups[0]["lr"], scheduler.state_dict()

    replays(graphed, loop, tolerance=0)


@pytest.mark.parametrize("as_tensor", [True, False])
def test_a_rate_assigned_inside(graphed, device, rand, as_tensor):
    def loop(wrap):
        model = trainable(device)
        optimizer = gr.capturable(optim.SGD(model.parameters(), 0.1))
        step, (group,) = whole_step(model, optimizer), optimizer.param_groups
        fast = wrap(lambda x: (group.__setitem__("lr", x.abs().mean() / 8 if as_tensor else 0.125), step(x)))
        for _ in range(STEPS):
            group["lr"] = 0.5
            yield fast(rand()), group["lr"]

    replays(graphed, loop, tolerance=0)


def test_a_group_held_from_before_still_counts(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        group = {"params": list(model.parameters())}
        optimizer = optim.SGD([group], 0.1)
        step = wrap(whole_step(model, optimizer))
        if wrap is not unwrapped:
            gr.capturable(optimizer)
        for number in range(3 * STEPS):
            group["lr"] = 0.5 ** (1 + number // STEPS)
            yield step(rand())

    replays(graphed, loop)


@pytest.mark.parametrize("name", ["SGD with momentum", "AdamW"])
def test_fused_steps_take_what_stock_ones_do(device, rand, name):
    """A skipped first step, a parameter unfrozen later, and gradients with other strides."""
    model, batches, weights = trainable(device), [rand() for _ in range(5)], []
    for prepare in (gr.capturable, lambda optimizer: optimizer):
        twin, scaler = copy.deepcopy(model), torch.amp.GradScaler(device, 4.0)
        optimizer = prepare(OPTIMIZERS[name](twin.parameters()))
        for number, x in enumerate(batches):
            twin[0].requires_grad_(number > 2)
            optimizer.zero_grad()
            scaler.scale(twin(x).sum() * (1 if number else torch.inf)).backward()
            twin[2].weight.grad = twin[2].weight.grad.t().contiguous().t()
            scaler.step(optimizer)
            scaler.update()
        weights.append(twin.state_dict())
    torch.testing.assert_close(*weights)


def test_the_latest_assignment_to_a_group_or_to_its_old_dict_wins(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        optimizer = optim.SGD(model.parameters(), 0.1)
        (held,) = optimizer.param_groups
        step = wrap(whole_step(model, as_ours(wrap, optimizer)))
        for number in range(3 * STEPS):
            if number % STEPS == STEPS - 1:
                held["lr"] = 1 / number
            if number == STEPS - 1:
                optimizer.param_groups[0]["lr"] = 0.01
            yield optimizer.param_groups[0]["lr"], step(rand()), model.state_dict()

    replays(graphed, loop, 1e-4)


@pytest.mark.parametrize("name", ["SGD with momentum", "AdamW"])
@pytest.mark.parametrize("layout", ["gaps", "transposed buffer", "channels last"])
@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_layouts_that_a_fused_kernel_cannot_walk(graphed, device, rand, name, layout):
    def loop(wrap):
        weight = torch.nn.Parameter(rand(2, 4, 3, 8)[..., ::2] if layout == "gaps" else rand(2, 4, 3, 4))
        optimizer, buffer = as_ours(wrap, OPTIMIZERS[name]([weight])), torch.zeros(4, 3, 4, 2, device=device)
        if layout == "transposed buffer":
            weight.grad = buffer.permute(3, 2, 1, 0)

        def step(x):
            buffer.zero_() if layout == "transposed buffer" else optimizer.zero_grad()
            (weight * x).sin().sum().backward()
            optimizer.step()

        step(rand())
        if layout == "channels last":
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        fast = wrap(step)
        for _ in range(STEPS):
            yield fast(rand()), weight, buffer

    replays(graphed, loop, 1e-4)


@pytest.mark.parametrize("number_type", [float, np.array, torch.tensor])
def test_assigning_a_rate_leaves_a_shared_tensor_alone(graphed, device, rand, number_type):
    def loop(wrap):
        model, rate = trainable(device), torch.tensor(0.1, device=device)
        optimizer = optim.SGD([{"params": model[index].parameters()} for index in (0, 2)], rate)
        step = wrap(whole_step(model, as_ours(wrap, optimizer)))
        for number in range(STEPS):
            optimizer.param_groups[0]["lr"] = (float if wrap is unwrapped else number_type)(number / 100)
            yield step(rand()), model.state_dict(), rate
            rate.mul_(0.9)

    assert replays(graphed, loop, 1e-4).captures == 1


@pytest.mark.parametrize("name", ["AdamW", "RMSprop with momentum"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_group_added_between_replays(graphed, device, rand, name, by_hand):
    def loop(wrap):
        model = trainable(device)
        optimizer = as_ours(wrap, OPTIMIZERS[name](model[0].parameters()))
        step = whole_step(model, optimizer)
        fast = wrap(lambda x: (model.zero_grad(), step(x)))
        for number in range(2 * STEPS):
            if number == STEPS and by_hand:
                optimizer.param_groups.append({**optimizer.param_groups[0], "params": list(model[2].parameters())})
            elif number == STEPS:
                optimizer.add_param_group({"params": model[2].parameters()})
            optimizer.param_groups[-1]["lr"] *= 0.9
            yield fast(rand()), model.state_dict()

    assert replays(graphed, loop, 1e-4).captures == 2


@pytest.mark.parametrize(("first", "second"), [(optim.NAdam, "SGD with momentum"), (optim.Adagrad, "AdamW")])
def test_another_kind_of_optimizer_takes_over_the_groups(graphed, device, rand, first, second):
    def loop(wrap):
        model = trainable(device)
        earlier = as_ours(wrap, first(model.parameters(), 0.01))
        optimizer = OPTIMIZERS[second](earlier.param_groups, **({"momentum": 0.5} if "SGD" in second else {}))
        step = wrap(whole_step(model, as_ours(wrap, optimizer)))
        for _ in range(STEPS):
            optimizer.param_groups[0]["lr"] *= 0.9
            yield step(rand()), model.state_dict()

    replays(graphed, loop, 1e-4)


@pytest.mark.parametrize("name", ["AdamW", "RMSprop with momentum"])
def test_a_model_moved_afterwards(graphed, device, rand, name):
    def loop(wrap):
        model = trainable("cpu")
        optimizer = as_ours(wrap, OPTIMIZERS[name](model.parameters()))
        step = wrap(whole_step(model.to(device), optimizer))
        for _ in range(STEPS):
            optimizer.param_groups[0]["lr"] *= 0.7
            yield step(rand()), model.state_dict()

    assert replays(graphed, loop, 1e-4).captures == 1


def test_sparse_gradients_get_a_clear_error():
    table = torch.nn.Embedding(3, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(gr.InputError, match="sparse"):
        gr.capturable(optim.SGD(table.parameters())).step()


def test_a_users_tensor_rate_stays_theirs(graphed, device, rand):
    def loop(wrap):
        model, rate = trainable(device), torch.tensor(0.1, device=device)
        step = wrap(whole_step(model, gr.capturable(optim.SGD(model.parameters(), rate))))
        for _ in range(STEPS):
            yield step(rand())
            rate.mul_(0.5)

    replays(graphed, loop, tolerance=0)


def test_made_capturable_mid_run_and_given_another_group(graphed, device, rand):
    def loop(wrap):
        model = trainable(device)
        optimizer = optim.Adam(model[0].parameters(), 0.01)
        whole_step(model, optimizer)(rand())
        assert gr.capturable(gr.capturable(optimizer)) is optimizer
        step = wrap(whole_step(model, optimizer))
        for number in range(3 * STEPS):
            if number == STEPS:
                optimizer.add_param_group({"params": model[2].parameters()})
            optimizer.param_groups[-1]["lr"] = 0.1 / (1 + number)
            yield step(rand()), model.state_dict()

    replays(graphed, loop, tolerance=0)


@pytest.mark.parametrize("name", ["SGD with momentum", "AdamW", "RMSprop"])
@pytest.mark.parametrize("into", ["graphed", "plain", "the same objects"])
def test_a_checkpoint_resumes(graphed, device, rand, name, into):
    def start(is_graphed):
        model = trainable(device)
        optimizer = OPTIMIZERS[name](model.parameters())
        step = whole_step(model, gr.capturable(optimizer) if is_graphed else optimizer)
        return (model, optimizer, schedules.CosineAnnealingLR(optimizer, 30)), graphed(step) if is_graphed else step

    def train(parts, step, batches):
        return torch.stack([(step(x), parts[2].step())[0] for x in batches])

    batches, file = [rand() for _ in range(STEPS)], io.BytesIO()
    parts, step = start(True)
    train(parts, step, batches)
    torch.save([each.state_dict() for each in parts], file)
    want = train(parts, step, batches)
    if into != "the same objects":
        parts, step = start(into == "graphed")
    file.seek(0)
    for part, saved in zip(parts, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(saved)
    before = gr.report(step).replays if into != "plain" else 0
    tolerance = 1e-4 * (into == "plain")
    torch.testing.assert_close(train(parts, step, batches), want, rtol=tolerance, atol=tolerance)
    assert into == "plain" or gr.report(step).replays - before >= STEPS - 3


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_its_state_dict_is_a_stock_one(device, rand, name):
    model, x, saved = trainable(device), rand(), []
    for prepare in (gr.capturable, lambda optimizer: optimizer):
        twin = copy.deepcopy(model)
        optimizer = prepare(OPTIMIZERS[name](twin.parameters()))
        whole_step(twin, optimizer)(x)
        saved.append(optimizer.state_dict())
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    torch.testing.assert_close(saved[0]["state"], saved[1]["state"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda weight: weight, "not a Parameter"),
        (lambda weight: optim.LBFGS([weight]), "graph the closure"),
        (lambda weight: optim.SparseAdam([weight]), "dense ones and Adam"),
        (lambda weight: optim.Optimizer([weight], {}), "outside the graphed function"),
        (lambda weight: optim.Adam([weight], differentiable=True), "differentiable"),
        (lambda weight: optim.Adam([weight.detach().cfloat().requires_grad_()]), "complex"),
        (lambda weight: optim.SGD([weight], torch.tensor(0.1, dtype=torch.float64)), "must be a float"),
    ],
)
def test_what_cannot_be_made_capturable_is_left_alone(make, message):
    optimizer = make(torch.nn.Parameter(torch.ones(2)))
    with pytest.raises(gr.InputError, match=message):
        gr.capturable(optimizer)
    assert all(type(group) is dict for group in getattr(optimizer, "param_groups", ()))
