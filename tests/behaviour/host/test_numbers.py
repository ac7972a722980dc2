"""Numbers that change from call to call, in state or in arguments, need no new graph and are never frozen."""

import collections
import copy
import functools
import itertools
import math
import random
import threading
from math import cos
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.outcomes import expect_fallbacks
from torch import nn
from torch.optim import lr_scheduler as schedules

import graphreplay as gr


def counting(use):
    def step(state, x):
        state.n += 1
        return use(x, state.n)

    return step


ARITHMETIC = {
    "returned": lambda x, n: (x + 1, n, n * 2 - 1, n / 3, -n, n**2, divmod(n, 3), round(n / 7, 2)),
    "math": lambda x, n: x * math.exp(-n / 10) + math.floor(n / 2) + math.log(n, 3),
    "imported by name": lambda x, n: x * cos(n),
    "converted": lambda x, n: (x * float(n), int(n / 2)),
    "limited": lambda x, n: x * min(1.0, n / 10) + max([0.5, 4 / n]),
    "summed": lambda x, n: (x + 1, sum(0.1 * n * k for k in range(5))),
    "numpy": lambda x, n: (x * float(np.sqrt(n)), np.float32(n) / 3),
    "type tests": lambda x, n: x * (2 if type(n) is int and isinstance(n / 2, float) else 3),
    "copied": lambda x, n: (x + 1, copy.deepcopy({"n": n})),
    "in a new tensor": lambda x, n: x + torch.tensor([n, 2.0], device=x.device).sum(),
    "in a local function": lambda x, n: [x * math.sqrt(n + k) for k in range(2)],
    "compared with None": lambda x, n: x * (n if n != None else 1),  # noqa: E711
}


@pytest.mark.parametrize("use", ARITHMETIC.values(), ids=ARITHMETIC)
def test_a_counter_is_followed_by_one_graph(stateful, use):
    pair = stateful(counting(use), lambda: {"n": 0})
    pair.replays(calls=16)
    assert pair.report.captures == 1


def assigning(x, s):
    y = x * 2
    y[:, 1] = s
    return y


OPERANDS = {
    "mul": lambda x, s: (x * s, s * x, torch.mul(x, s), x.clone().mul_(s)),
    "add": lambda x, s: (x + s, s + x, x - s, s - x, x.clone().add_(s)),
    "div": lambda x, s: (x / s, s / x, x.clone().div_(s)),
    "alpha": lambda x, s: (x.add(x.flip(0), alpha=s), x.clone().sub_(x.flip(0), alpha=s)),
    "compare": lambda x, s: (x > s, s > x, x.le(s), x == s),
    "clamp": lambda x, s: (x.clamp(-s, s), x.clamp(max=s), x.clamp_min(s), torch.clip(x, s, 2)),
    "choose": lambda x, s: (x.masked_fill(x > 0, s), torch.where(x > 0, x, s)),
    "fill": lambda x, s: (torch.full_like(x, s), x.new_full((2,), s), x.clone().fill_(s)),
    "lerp": lambda x, s: x.lerp(x.flip(0), s),
    "addcmul": lambda x, s: (x.addcmul(x, x.flip(0), value=s), x.addcdiv(x, x.flip(0), value=s)),
    "no axes": lambda x, s: x.sum() * s,
    "whole numbers": lambda x, s: ((x * 9).int() * s, (x * 9).long() + int(s * 100)),
    "lists": lambda x, s: (*torch._foreach_mul([x, x + 1], s), *torch._foreach_add([x], [x + 1], alpha=s)),
    "assigned": assigning,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("use", OPERANDS.values(), ids=OPERANDS)
def test_a_number_argument_reaches_an_op_with_the_plain_calls_rounding(twins, rand, device, use, dtype):
    # The CPU's kernels round a number at other points than a GPU's do.
    tolerance = 0 if device == "cuda" else None
    pair = twins(lambda: (use, None), lambda: (rand().to(dtype), random.random() + 0.01), tolerance=tolerance)
    pair.replays(calls=12)
    assert pair.report.captures == 1


def test_numbers_inside_containers_are_followed(twins, rand):
    def step(batch, totals):
        x, (index, share) = batch
        totals["seen"] += len(x)
        return x * share, index

    def make():
        return (rand(), (random.randrange(10**6), random.random())), {"seen": random.randrange(10**6)}

    pair = twins(lambda: (step, None), make)
    pair.replays(calls=12)
    assert pair.report.captures == 1


def test_a_comparison_picks_a_graph(stateful):
    pair = stateful(counting(lambda x, n: x.sin() if n % 4 == 0 else x * n), lambda: {"n": 0})
    pair.replays(calls=24)
    assert pair.report.captures == 2
    assert pair.report.replays >= 18


def test_a_path_that_cannot_replay_leaves_the_other_alone(stateful, capsys):
    def step(state, x):
        state.n += 1
        if state.n % 10 < 5:
            print(state.n)
        return x * 2

    pair = stateful(step, lambda: {"n": 0})
    with expect_fallbacks("io", maybe=["changing_state"]):
        for _ in range(40):
            pair.call()
    assert pair.report.replays >= 15
    assert capsys.readouterr().out.split() == [str(n) for n in range(1, 41) if n % 10 < 5 for _ in range(2)]


def test_a_schedule_set_between_calls_needs_no_more_graphs(stateful):
    pair = stateful(lambda state, x: x * state.rate, lambda: {"rate": 1.0})
    for _ in range(8):
        pair.change(lambda state: setattr(state, "rate", state.rate * 0.9))
        pair.replays()
    assert pair.report.captures == 3


def test_a_sum_that_starts_as_a_whole_number_keeps_its_types(stateful):
    def step(state, x):
        state.total += x.sum().item()
        return x + 1

    pair = stateful(step, lambda: {"total": 0})
    for _ in range(5):
        pair.replays()
        pair.change(lambda state: setattr(state, "total", 0))
    assert pair.report.captures <= 2


def test_arithmetic_that_raises_does_so_with_the_plain_calls_effects(graphed, rand, device):
    total, state = torch.zeros(4, 8, device=device), SimpleNamespace(n=-10)

    @graphed
    def step(x):
        total.add_(1)
        state.n += 1
        return total.mul_(1) + x * (1 / state.n)

    for _ in range(9):
        step(rand())
    assert gr.report(step).replays
    with pytest.raises(ZeroDivisionError):
        step(rand())
    assert (state.n, total[0, 0].item()) == (0, 10)


kind_of = type
UNFOLLOWED = {
    "range": lambda x, n: sum(x * k for k in range(n)),
    "size": lambda x, n: x + x.new_ones(n).sum(),
    "key": lambda x, n: x * {k: k / 2 for k in range(99)}[n],
    "text": lambda x, n: (x + 1, f"step {n}"),
    "exponent": lambda x, n: x.abs() ** (1 / n),
    "a type test that is out of sight": lambda x, n: x * (2 if next(map(kind_of, [n])) is int else 3),
}


@pytest.mark.parametrize("use", UNFOLLOWED.values(), ids=UNFOLLOWED)
def test_a_counter_that_cannot_be_followed_is_not_frozen(stateful, use):
    reason = stateful(counting(use), lambda: {"n": 0}).falls_back("changing_state", calls=16, blamed=False)
    assert ", and " in reason.message


def test_an_argument_that_cannot_be_followed_has_a_graph_for_each_value(twins, rand):
    sizes = itertools.cycle([1, 1, 2, 2, 3, 3, 4, 4])
    pair = twins(lambda: (lambda x, n: x[:n] * 2, None), lambda: (rand(), next(sizes)))
    pair.replays(calls=24)
    assert pair.report.captures == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_backward_pass_in_the_call_uses_that_calls_number(twins, rand, device, dtype):
    def build():
        model = nn.Linear(8, 8).to(device, dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

        def step(x, weight):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = weight / 10
            (model(x).clamp(max=weight).square().mean() * weight).backward()
            optimizer.step()

        return step, model

    pair = twins(build, lambda: (rand().to(dtype), random.random()), tolerance=0 if device == "cuda" else None)
    pair.replays(calls=14)


def test_a_later_backward_pass_uses_the_number_of_its_own_forward_pass(graphed, rand):
    def scale(x, by):
        return (x * by).tanh() / by + by

    fast = graphed(scale)
    for _ in range(8):
        pairs = [(rand().requires_grad_(), random.random() + 0.5) for _ in range(2)]
        for (x, by), y in zip(pairs, [fast(*each) for each in pairs], strict=True):
            torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, scale(x, by))))
    assert gr.report(fast).replays >= 10


def test_a_number_kept_for_a_custom_backward_is_not_frozen(graphed, rand):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x, by):
            context.by = by
            return x * 1

        @staticmethod
        def backward(context, gradient):
            return -context.by * gradient, None

    fast = graphed(lambda x, by: Reverse.apply(x, by))
    with expect_fallbacks("changing_signature"):
        for _ in range(16):
            x, by = rand().requires_grad_(), random.random()
            fast(x, by).sum().backward()
            torch.testing.assert_close(x.grad, torch.full_like(x, -by))


@pytest.mark.parametrize("make", [list, collections.deque, lambda: collections.deque(maxlen=3)])
def test_appends_are_repeated(stateful, make):
    def step(state, x):
        state.history.append({"mean": x.mean(), "sum": x.sum().item()})
        state.history.extend([x + 1])
        return len(state.history)

    pair = stateful(step, lambda: {"history": make()})
    pair.replays(calls=12)
    pair.change(lambda state: setattr(state, "history", make()))
    pair.replays()
    assert pair.report.captures == 1


@pytest.mark.parametrize(
    "read", [lambda state: state.history[0], lambda state: sum(state.history), lambda state: len(state.again[0])]
)
def test_a_list_that_is_also_read_is_not_frozen(stateful, read):
    def step(state, x):
        state.history.append(x.sum())
        return x + read(state)

    def make():
        return {"history": (history := []), "again": (history,)}

    stateful(step, make).falls_back("changing_state", calls=14, blamed=False)


def test_the_code_of_a_function_is_its_own_again_after_the_capture(stateful):
    def use(x, n):
        return x * math.sqrt(n)

    code = use.__code__
    stateful(counting(use), lambda: {"n": 0}).replays()
    assert use.__code__ is code


def test_a_counter_counts_each_call_once_beside_a_busy_thread(stateful):
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            pass

    def step(state, x):
        state.n += 1
        if state.n % 3 == 0:
            state.thirds += 1
        return sum(x * k for k in range(30))

    pair, thread = stateful(step, lambda: {"n": 0, "thirds": 0}), threading.Thread(target=spin)
    thread.start()
    try:
        with expect_fallbacks(maybe=["changing_state"]):
            for _ in range(30):
                pair.call()
    finally:
        stop.set()
        thread.join()
    assert pair.report.replays


def test_a_list_that_is_passed_in_is_appended_to(graphed, rand):
    @graphed
    def step(history, x):
        history.append(x.sum().item())
        return len(history)

    history, inputs = [], [rand() for _ in range(12)]
    assert [step(history, x) for x in inputs] == list(range(1, 13))
    assert history == [x.sum().item() for x in inputs]
    assert gr.report(step).replays >= 6


def test_a_growing_list_argument_that_is_read_is_not_frozen(graphed, rand):
    fast, weights = graphed(lambda weights, x: x * sum(weights)), []
    with expect_fallbacks(maybe=["changing_signature"]):
        for count in range(1, 30):
            weights.append(1)
            torch.testing.assert_close(fast(weights, x := rand()), x * count)


def test_a_container_of_numbers_that_is_only_replaced_may_change(stateful):
    def step(state, x):
        state.n += 1
        state.total += x.sum().item()
        state.latest = {"mean": state.total / state.n, "x": x + 1}

    pair = stateful(step, lambda: {"n": 0, "total": 0.0, "latest": None})
    pair.replays(calls=12)
    assert "pieces" not in str(pair.report)


def test_a_path_that_was_not_warmed_up_goes_through_math(stateful):
    def rarely(n):
        return math.sqrt(n)

    pair = stateful(counting(lambda x, n: x * (rarely(n) if n % 4 == 0 else 1.5)), lambda: {"n": 0})
    pair.replays(calls=24)


def test_no_stand_in_stays_in_a_cache(stateful):
    remembered = functools.cache(lambda n: n)
    pair = stateful(counting(lambda x, n: (x + 1, remembered(n % 16))), lambda: {"n": 0})
    fast = pair.fast
    with expect_fallbacks(maybe=["changing_state"]):
        assert [fast(torch.ones(1, device=pair.device))[1] for _ in range(15)] == list(range(1, 16))
    assert {type(remembered(n)) for n in range(16)} == {int}


def test_compiled_code_that_reads_a_counter_is_not_frozen(stateful):
    scale = torch.compile(lambda x, n: x * n, backend="eager", dynamic=True)
    pair = stateful(counting(scale), lambda: {"n": 2})
    with expect_fallbacks(maybe=["changing_state"]):
        for _ in range(16):
            pair.call()
    assert pair.report.replays or pair.report.reasons


def test_a_rate_that_the_step_schedules_and_logs_is_exact(twins, device):
    def build():
        model = nn.Linear(8, 8).to(device)
        optimizer, state = gr.capturable(torch.optim.AdamW(model.parameters())), SimpleNamespace(n=0, rates=[])
        (group,) = optimizer.param_groups

        def step(x):
            state.n += 1
            state.rates.append(group["lr"])
            group["lr"] = 0.1 * math.cos(state.n / 50)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return step, (model, state)

    twins(build).replays(calls=12)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: schedules.CosineAnnealingLR(x, 99),
        lambda x: schedules.OneCycleLR(x, 0.1, 99),
        lambda x: schedules.LambdaLR(x, lambda n: min(1.0, n / 99)),
    ],
)
def test_a_scheduler_may_be_stepped_in_the_call(twins, device, make):
    def build():
        model = nn.Linear(8, 8).to(device)
        scheduler = make(optimizer := gr.capturable(torch.optim.SGD(model.parameters(), 0.1)))

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            scheduler.step()
            return scheduler.get_last_lr()

        return step, model

    twins(build).replays(calls=14)


def test_an_eager_function_gets_this_calls_numbers(twins):
    def build():
        state = SimpleNamespace(n=0, lines=[])

        @gr.eager
        def log(loss):
            state.lines.append(f"{state.n} {loss:.3f}")
            if state.n == 9:
                state.n = 100

        def step(x):
            state.n += 1
            log(x.sum().item())
            return x * state.n

        return step, state

    pair = twins(build)
    pair.replays(calls=16)
    assert pair.state.n == 107


def test_a_counter_indexes_tensors(stateful, device):
    def step(state, x):
        state.n += 1
        state.rows[:, state.n % 20] = x * state.betas[-state.n] + state.on_cpu[state.n]
        state.rows[0, state.n % 19, 0] = state.n

    def make():
        betas, rows = torch.rand(99), torch.zeros(4, 20, 8, device=device)
        return {"n": 0, "betas": betas.to(device), "on_cpu": betas + 1, "rows": rows}

    pair = stateful(step, make)
    pair.replays(calls=24)
    assert pair.report.captures == 1


def test_an_index_out_of_range_raises_as_in_eager(graphed, rand):
    table, fast = rand(12, 8), graphed(lambda x, n: x + table[n])
    for n in range(12):
        torch.testing.assert_close(fast(x := rand(), n), x + table[n])
    assert gr.report(fast).replays
    with pytest.raises(IndexError):
        fast(rand(), 12)


def written_after_it_is_indexed(state, x):
    row = state.rows[state.n]
    state.rows.add_(x[0])
    return row + 1


VIEWS = [written_after_it_is_indexed, lambda s, x: s.rows[s.n].add_(x[0]) + 1, lambda s, x: (x + 1, s.rows[s.n])]


@pytest.mark.parametrize("use", VIEWS)
def test_an_indexed_view_that_a_copy_could_not_stand_for_is_not_followed(stateful, rand, use):
    def step(state, x):
        state.n += 1
        return use(state, x)

    stateful(step, lambda: {"n": 0, "rows": rand(30, 8)}).falls_back("changing_state", calls=14, blamed=False)


GRADIENTS = {
    "vmap": lambda w, by: torch.vmap(lambda row: row * by)(w),
    "lerp under vmap": lambda w, by: torch.vmap(lambda row: row.lerp(row.flip(0) * 2, by))(w),
    "alpha before the tensor": lambda w, by: torch.add(w, by, w),
    "grad": lambda w, by: torch.func.grad(lambda a: (a * a * by).sum())(w.detach()) * w,
}


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize("use", GRADIENTS.values(), ids=GRADIENTS)
def test_no_placeholder_reaches_a_gradient(graphed, rand, use):
    fast = graphed(use)
    with expect_fallbacks(maybe=["changing_signature"]):
        for _ in range(12):
            w, by = rand().requires_grad_(), random.random()
            torch.testing.assert_close(*(torch.autograd.grad(f(w, by).sum(), w) for f in (fast, use)))


def test_a_custom_op_is_not_taken_for_the_built_in_of_its_name(pair, rand):
    with torch.library._scoped_library("named_alike", "DEF") as library:
        library.define("mul(Tensor self, float other) -> Tensor")
        library.impl("mul", lambda x, by: x * by + 100, "CompositeExplicitAutograd")
        both = pair(lambda x, by: torch.ops.named_alike.mul(x, by))
        with expect_fallbacks(maybe=["changing_signature"]):
            for _ in range(12):
                both.call(lambda: (rand(), random.random()))


def test_few_values_that_are_assigned_before_a_break_get_a_graph_each(twins, rand):
    values = itertools.cycle([1.0, 1.0, 2.0, 2.0, 3.0, 3.0])

    def step(x, value):
        y = assigning(x, value)
        return y + 1 if x.abs().sum() > 0 else y

    twins(lambda: (step, None), lambda: (rand(), next(values))).replays(calls=20)


def test_state_that_is_used_under_a_lock_is_not_followed(stateful):
    lock = threading.Lock()

    def step(state, x):
        with lock:
            state.n += 1
        return x + 1

    stateful(step, lambda: {"n": 0}).falls_back("changing_state", calls=14, blamed=False, saying=["lock"])


@pytest.mark.parametrize("cls", [float, np.float32, np.float64, np.int64, np.uint8])
def test_an_argument_keeps_its_type_and_its_zero(twins, rand, cls):
    values = itertools.chain(range(1, 9), [0, -0.0], itertools.count(9))
    pair = twins(lambda: (lambda x, n: (x * n, n), None))
    for value in itertools.islice(values, 12):
        pair.call(lambda value=value: (rand(), cls(value)))
    assert pair.report.replays == 7
