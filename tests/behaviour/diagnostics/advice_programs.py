"""For each fix, a program that gets it. With `run.followed`, it is that program with the fix followed.

A program returns a function that makes call number `n`, and returns all that the call should leave as eager does.
"""

import collections
import contextlib
import hashlib
import random
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import graphreplay as gr

PROGRAMS = []


def gets(*fixes, calls=16, on=None):
    """The program's report must have the fixes that start with these words. `on` is its only device, if any."""

    def register(program):
        PROGRAMS.append(pytest.param(program, fixes, calls, on, id=program.__name__))
        return program

    return register


def each_call(run, function, **options):
    fast = run.graphed(function, **options)
    return lambda n: fast(run.rand())


def moved_out(name, fix, act, **where):
    """For a fix that moves `act()` from the function to its caller."""

    def program(run):
        fast = run.graphed(lambda x: (run.followed or act(), x * 2)[1])
        return lambda n: (run.followed and act(), fast(run.rand()))[1]

    program.__name__ = name
    gets(fix, **where)(program)


moved_out("clock", "Read the clock outside", lambda: time.time())
moved_out("printing", "Move the input or output out", lambda: print())
moved_out("seeding", "Seed and create generators outside", lambda: torch.default_generator.manual_seed(0))
moved_out("setting", "Change or leave that setting outside", lambda: sys.getrecursionlimit())
moved_out("profiler_hook", "Start debuggers and profilers outside", lambda: sys.getprofile())
moved_out("waiting", "Wait for the device after", lambda: torch.cuda.synchronize(), on="cuda")
moved_out("memory_statistics", "Read or reset them outside", lambda: torch.cuda.memory_allocated(), on="cuda")


# Python's effects and state


@gets("Move the input or output out")
def printing_eagerly(run):
    show = gr.eager(lambda x: print(x.sum())) if run.followed else lambda x: print(x.sum())
    return each_call(run, lambda x: (show(x * 3), x * 2)[1])


@gets("Draw the number outside")
def host_draw(run):
    fast = run.graphed(lambda x, by: x * (by if run.followed else random.random()))
    return lambda n: fast(run.rand(), torch.tensor(random.random(), device=run.device))


@gets("Hold the lock outside")
def lock(run):
    held = threading.Lock()

    def locked(function, x):
        held.acquire()
        try:
            return function(x)
        finally:
            held.release()

    fast = run.graphed((lambda x: x * 2) if run.followed else lambda x: locked(torch.sin, x))
    return lambda n: locked(fast, run.rand()) if run.followed else fast(run.rand())


@gets("Advance the iterator outside")
def iterator(run):
    scales = iter(range(99))
    fast = run.graphed((lambda x, by: x * by) if run.followed else lambda x, by: x * next(scales))
    return lambda n: fast(run.rand(), next(scales) if run.followed else None)


@gets("Keep that data in a device tensor")
def written_host_array(run):
    counts = torch.zeros(3, device=run.device) if run.followed else np.zeros(3)

    def step(x):
        counts[0] += 1
        return x * 2

    fast = run.graphed(step)
    return lambda n: (fast(run.rand()), counts.tolist())


@gets("Pass its values as arguments, or give key=")
def extension_object(run):
    digest = hashlib.sha256()
    fast = run.graphed(lambda x: x + digest.digest()[0], key=(lambda x: digest.digest()) if run.followed else None)
    return lambda n: (digest.update(b"a" * (n == 8)), fast(run.rand()))


@gets("Return and store tensors")
def generator_result(run):
    fast = run.graphed(lambda x: (list if run.followed else iter)(each for each in (x + 1, x + 2)))
    return lambda n: list(fast(run.rand()))


@gets("Give the function only the objects")
def cyclic_argument(run):
    items, fast = [2.0], run.graphed(lambda x, items: x * items[0])
    items.append(items)
    return lambda n: fast(run.rand(), items[:1] if run.followed else items)


@gets("Move the code that uses it out")
def counter_as_text(run):
    state = SimpleNamespace(n=0)

    def step(x):
        state.n += 1
        return x * state.n, run.followed or f"step {state.n}"

    fast = run.graphed(step)
    return lambda n: (fast(run.rand()), f"step {state.n}")


@gets("Move the code that uses it out")
def growing_tensor(run):
    state = SimpleNamespace(rows=torch.zeros(32 if run.followed else 1, 4, device=run.device))
    at = torch.zeros(1, dtype=torch.long, device=run.device)

    def step(x):
        state.rows = state.rows.index_copy_(0, at.add_(1), x[:1]) if run.followed else torch.cat([state.rows, x[:1]])
        return state.rows.sum(0)

    return each_call(run, step)


@gets("Return the value, and append it after")
def queue_of_another_thread(run):
    results, stop = collections.deque(), threading.Event()

    def consume(results):
        while not stop.wait(0.001):
            len(results)

    thread = threading.Thread(target=consume, args=(results,))
    thread.start()
    run.exits.callback(lambda: (stop.set(), thread.join()))
    fast = run.graphed((lambda x: x * 2) if run.followed else lambda x: results.append(x * 2))
    return lambda n: (results.append(fast(run.rand())) if run.followed else fast(run.rand()), results.pop())


# Arguments that keep changing


@gets("Move that use of the number out")
def number_as_size(run):
    fast = run.graphed((lambda x, scale: x * scale) if run.followed else lambda x, n: x * x.new_ones(n).sum())
    return lambda n: fast(run.rand(), torch.ones(n, device=run.device).sum() if run.followed else n)


@gets("Move that use of the number out")
def number_as_text(run):
    fast = run.graphed(lambda x, t: (x * t, run.followed or f"{t:.2f}"))
    return lambda n: (fast(run.rand(), n / 7), f"{n / 7:.2f}")


@gets("If a 0-d tensor would do")
def number_as_exponent(run):
    fast = run.graphed(lambda x, t: x.abs() ** t, dynamic=("t",) if run.followed else ())
    return lambda n: fast(run.rand(), 1.1 + n / 7)


@gets("Give graphed ")
def number_beside_buckets(run):
    buckets = gr.Buckets({"batch": (3,)}, {"x": "batch _"}, "batch _")
    fast = run.graphed(lambda x, t: x * t, buckets=buckets, dynamic=("t",) if run.followed else ())
    return lambda n: fast(run.rand(), n / 7)


@gets("Most changing numbers")
def read_beside_buckets(run):
    return each_call(run, lambda x: (x * 2, x.sum().item()), buckets=None if run.followed else "auto")


@gets("Give graphed ", calls=30)
def changing_shape(run):
    fast = run.graphed(lambda x: x * 2, buckets="auto" if run.followed else None)
    return lambda n: fast(run.rand(n + 1, 4))


@gets("Pad that argument to a few shapes", calls=30)
def changing_shape_of_numpy(run):
    fast = run.graphed(lambda array: torch.as_tensor(array, device=run.device).sum())
    return lambda n: fast(np.pad(np.ones(n + 1), (0, 31 - n if run.followed else 0)))


@gets("Give graphed ", calls=30)
def changing_shape_in_a_list(run):
    fast = run.graphed(lambda pair: pair[0].sum(), buckets="auto" if run.followed else None)
    return lambda n: fast([run.rand(n + 1)])


@gets("Pass a dense tensor")
def sparse_argument(run):
    fast = run.graphed(lambda x: (x * 2).to_dense())
    return lambda n: fast(run.rand().to_sparse().to_dense() if run.followed else run.rand().to_sparse())


@gets("Do that to the array before the call")
def numpy_argument(run):
    def center(array):
        return array - np.median(array)

    fast = run.graphed(lambda array: torch.as_tensor(array if run.followed else center(array), device=run.device) * 2)
    return lambda n: fast((center if run.followed else np.copy)(np.random.randn(5)))


@gets("Keep that argument to a few values", calls=30)
def changing_text(run):
    fast = run.graphed(lambda x, name: x * len(name))
    return lambda n: fast(run.rand(), "a" * (n % 2 if run.followed else n))


@gets("Raise max_graphs", calls=60)
def more_shapes_than_graphs(run):
    fast = run.graphed(lambda x: x * 2, max_graphs=4 if run.followed else 2)
    return lambda n: fast(run.rand(1 + n // 4 % 4))


# Reads, shapes and tensors


@gets("Return the value and use it after the call")
def read_as_text(run):
    fast = run.graphed(lambda x: x.sum().item() if run.followed else f"{x.sum().item():.2f}")
    return lambda n: f"{float(fast(run.rand())):.2f}"


@gets("Return the value and use it after the call", calls=40)
def read_as_index(run):
    table = run.rand(99)
    fast = run.graphed(lambda at: table[at[None]][0] * 2 if run.followed else table[at] * 2)
    return lambda n: fast(torch.tensor(n, device=run.device))


@gets("Join those tensors with torch.stack")
def list_of_tensors(run):
    return each_call(run, lambda x: (torch.stack if run.followed else torch.tensor)([x.min(), x.max()]).to(x.device))


@gets("Keep the shape fixed")
def mask(run):
    return each_call(run, lambda x: torch.where(x > 0, x, 0).sum() if run.followed else x[x > 0].sum())


@gets("Use dense tensors inside")
def sparse_inside(run):
    links = run.rand(3, 3) if run.followed else run.rand(3, 3).to_sparse()
    return each_call(run, lambda x: links @ x)


@gets("Leave that tensor's shape")
def reshaped_in_place(run):
    return each_call(run, lambda x: (x.t() if run.followed else x.t_()) * 2)


@gets("Keep that tensor on the GPU", on="cuda")
def written_cpu_tensor(run):
    count = torch.zeros(3, device=run.device if run.followed else "cpu")
    fast = run.graphed(lambda x: (count.add_(1), x * 2)[1])
    return lambda n: (fast(run.rand()), count.tolist())


@gets("Move the tensors and the model to the GPU", on="cuda")
def no_gpu_work(run):
    fast = run.graphed(lambda x: x * 2)
    return lambda n: fast(run.rand().to(run.device if run.followed else "cpu"))


@gets("Call that code outside", on="cpu")
def address(run):
    fast = run.graphed(lambda x: (run.followed or x.data_ptr(), x * 2)[1])
    return lambda n: fast(run.rand())


@gets("Move that operation out")
def operation_that_rejects_a_capture(run):
    def checked(x):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("This cannot be captured.")
        return x + 1

    fast = run.graphed(lambda x: (x if run.followed else checked(x)) * 2)
    return lambda n: fast(checked(run.rand()) if run.followed else run.rand())


@gets("Let the function capture before the profiler starts", on="cpu")
def under_a_profiler(run):
    fast, profiler = run.graphed(lambda x: x * 2), torch.profiler.profile(with_stack=True)
    return lambda n: (n == (4 if run.followed else 0) and not run.exits.enter_context(profiler), fast(run.rand()))


@gets("Call what graphed() returned")
def original_called(run):
    model = nn.Linear(4, 4).to(run.device).requires_grad_(False)
    fast = run.graphed(model)
    return lambda n: (fast if run.followed else model)(run.rand())


# Libraries. In a checkpoint a graph cannot break for PyTorch's checks.


def in_checkpoint(run, function):
    fast = run.graphed(lambda x: function(x))

    def call(n):
        x = run.rand().requires_grad_()
        return checkpoint(fast, x, use_reentrant=False).detach()

    return call


@gets("Make the distribution with validate_args=False")
def categorical(run):
    def act(x):
        policy = torch.distributions.Categorical(logits=x, validate_args=not run.followed)
        return policy.log_prob(policy.sample())

    return in_checkpoint(run, act)


@gets("Make the distribution with validate_args=False")
def normal(run):
    def act(x):
        policy = torch.distributions.Normal(x, x.exp(), validate_args=not run.followed)
        return policy.log_prob(policy.rsample().detach() if run.followed else policy.sample())

    return in_checkpoint(run, act)


def encoder(run, **options):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 1, **options).to(run.device)


@gets("Make the TransformerEncoder with enable_nested_tensor=False")
def nested_tensors(run):
    model, padding = encoder(run, enable_nested_tensor=not run.followed).eval(), torch.arange(3, device=run.device) > 1
    fast = run.graphed(lambda x: model(x[None], src_key_padding_mask=padding[None]))
    return torch.no_grad()(lambda n: fast(run.rand()))


@gets("Say whether the mask is causal")
def causal_mask(run):
    model, causal = encoder(run), nn.Transformer.generate_square_subsequent_mask(3, device=run.device)
    return in_checkpoint(run, lambda x: model(x[None], causal, is_causal=run.followed or None))


def training(run, optimizer_for):
    model = nn.Linear(4, 4).to(run.device)
    return model, optimizer_for(model.parameters()), lambda x: (model.zero_grad(), model(x).square().mean())[1]


@gets("Step the scheduler outside")
def scheduler(run):
    model, optimizer, loss = training(run, lambda weights: run.capturable(optim.SGD(weights, 0.1)))
    schedule = optim.lr_scheduler.MultiStepLR(optimizer, [3, 9])
    fast = run.graphed(lambda x: (loss(x).backward(), optimizer.step(), run.followed or schedule.step()))
    return lambda n: (fast(run.rand()), run.followed and schedule.step(), model.weight.detach().clone())


@gets("Call graphreplay.capturable(optimizer) once", "If its class overrides step()", on="cpu")
def own_step_under_a_scaler(run):
    class Own(optim.SGD):
        def step(self):
            return super().step()

    model, optimizer, loss = training(run, lambda weights: run.capturable(Own(weights, 0.1)))
    scaler = torch.amp.GradScaler(run.device, 4.0)

    def update():
        scaler.step(optimizer)
        scaler.update()

    # After `one_hot`, as after compiled code, rehearsal cannot break the graph for the scaler's test.
    labels = torch.arange(3, device=run.device)

    def step(x):
        scaler.scale(loss(x * nn.functional.one_hot(labels, 4))).backward()
        return run.followed or update()

    fast = run.graphed(step)
    return lambda n: (fast(run.rand()), run.followed and update(), model.weight.detach().clone())


@gets("Use dense gradients")
def sparse_gradients(run):
    table = nn.Embedding(5, 3, sparse=not run.followed).to(run.device)
    optimizer = run.capturable(optim.Adam(table.parameters())) if run.followed else optim.SparseAdam(table.parameters())
    fast = run.graphed(lambda rows: (optimizer.zero_grad(), table(rows).sum().backward(), optimizer.step()))
    return lambda n: (fast(run.rand().argmax(1)), table.weight.detach().clone())


@gets("Take the group from optimizer.param_groups")
def group_from_before(run):
    model, optimizer, loss = training(run, lambda weights: optim.SGD(weights, 0.1))
    old, new = optimizer.param_groups[0], run.capturable(optimizer).param_groups[0]
    # With buckets, a changing number is not followed.
    buckets = gr.Buckets({"batch": (3,)}, {"x": "batch _"}, None)
    fast = run.graphed(lambda x: (loss(x).backward(), optimizer.step()), buckets=buckets)
    return lambda n: ((new if run.followed else old).update(lr=0.1 / (n + 1)), fast(run.rand()), model.bias.tolist())


# Autograd


def with_gradient(run, function):
    fast = run.graphed(function)

    def call(n):
        x = run.rand().requires_grad_()
        fast(x).sum().backward()
        return x.grad

    return call


@gets("Detach that value")
def tracked_write(run):
    weight, total = run.rand().requires_grad_(), torch.zeros(3, 4, device=run.device)

    def step(x):
        total.add_((x * weight).detach() if run.followed else x * weight)

    fast = run.graphed(step)
    return lambda n: (fast(run.rand()), total.detach().clone())


@gets("Leave that tensor's shape")
def write_that_starts_a_history(run):
    weight, total = run.rand().requires_grad_(), torch.zeros(3, 4, device=run.device)
    fast = run.graphed(lambda x: total.add_((x * weight).detach() if run.followed else x * weight).sum().detach())
    return lambda n: (fast(run.rand()), total.detach_().clone())


@gets("Graph the whole step, with its backward pass")
def backward_that_stores(run):
    state, weight = SimpleNamespace(), run.rand().requires_grad_()

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, gradient):
            state.gradient = gradient * 2
            return gradient

    def forward(x):
        return (Spy.apply(weight * x) * x).sum()

    fast = run.graphed((lambda x: forward(x).backward()) if run.followed else forward)
    return lambda n: (fast(run.rand()) if run.followed else fast(run.rand()).backward(), state.gradient)


@gets("Run the whole forward pass inside")
def backward_into_an_argument(run):
    weight = run.rand().requires_grad_()
    fast = run.graphed(lambda x: (x * weight if run.followed else x).sin().sum().backward())
    return lambda n: (fast(run.rand() if run.followed else run.rand() * weight), weight.grad.clone())


@gets("Call requires_grad_() after")
def new_leaf(run):
    fast = run.graphed(lambda x: (x * 2).requires_grad_(not run.followed))
    return lambda n: fast(run.rand()).requires_grad_()


@gets("Register it before the call")
def hook_on_an_argument(run):
    def hooked(x):
        x.register_hook(lambda gradient: gradient * 2)
        return x

    fast = run.graphed(lambda x: (x if run.followed else hooked(x)).sin())
    return lambda n: torch.autograd.grad(fast(hooked(x := run.rand().requires_grad_())).sum(), x)


@gets("Do that after the call")
def retained_result(run):
    fast = run.graphed(lambda x: (y := x.sin(), run.followed or y.retain_grad())[0])

    def call(n):
        (y := fast(run.rand().requires_grad_())).retain_grad()
        y.square().sum().backward()
        return y.grad

    return call


@gets("Register the hook inside the function")
def gradient_of_a_hooked_tensor(run):
    def hooked(x):
        x.register_hook(lambda gradient: gradient * 2)
        return x

    fast = run.graphed(lambda x: torch.autograd.grad((hooked(x * 1) if run.followed else x).sin().sum(), x))
    return lambda n: fast((torch.Tensor.requires_grad_ if run.followed else hooked)(run.rand().requires_grad_()))


@gets("Detach what it returns or stores")
def two_backward_passes(run):
    weight = run.rand().requires_grad_()

    def step(x):
        (x * weight).sum().backward()
        return (x + weight).detach() if run.followed else x + weight

    return each_call(run, step)


@gets("Checkpoint with use_reentrant=False")
def reentrant_checkpoint(run):
    return with_gradient(run, lambda x: checkpoint(torch.sin, x * 2, use_reentrant=not run.followed))


@gets("Use an op that is not in place.")
def overwritten_activation(run):
    fast = run.graphed(lambda x: x.exp() + 1 if run.followed else x.exp().add_(1))
    return lambda n: fast(run.rand().requires_grad_()).detach()


@gets("Set the dropout inside the checkpoint to 0")
def dropout_beside_a_branch(run):
    def step(x):
        y = checkpoint(nn.functional.dropout, x * 2, 0.0 if run.followed else 0.5, use_reentrant=False)
        return y * 2 if x.abs().sum() > 0 else y

    return with_gradient(run, step)


# Control flow


@gets("Pass it tensors and plain values")
def generator_for_an_eager_function(run):
    total = gr.eager(lambda parts: sum(parts))
    return each_call(run, lambda x: total((list if run.followed else iter)(x * k for k in (2, 3))) + 1)


@gets("Return a clone()")
def eager_view(run):
    first = gr.eager(lambda x: x[0].clone() if run.followed else x[0])
    return each_call(run, lambda x: first(x * 2) + 1)


@gets("Use an op that is not in place, or clone()")
def write_to_an_eager_result(run):
    double = gr.eager(lambda x: x * 2)
    return each_call(run, lambda x: double(x + 1) + 1 if run.followed else double(x + 1).add_(1))


@gets("Return the value instead")
def eager_assignment(run):
    def step(x):
        y = None

        @gr.eager
        def assign(x):
            nonlocal y
            y = x * 2

        if run.followed:
            return gr.eager(torch.sin)(x + 1) + 1
        assign(x + 1)
        return y + 1

    return each_call(run, step)


@gets("Take the lock in that function")
def eager_under_a_lock(run):
    held, free = threading.Lock(), contextlib.nullcontext()

    @gr.eager
    def double(x):
        with held if run.followed else free:
            return x * 2

    def step(x):
        with free if run.followed else held:
            return double(x + 1)

    return each_call(run, step)


@gets("Edit the container after that call")
def edit_before_an_eager_call(run):
    double = gr.eager(lambda x: x * 2)

    def step(batch):
        batch.update({} if run.followed else {"seen": True})
        y = double(batch["x"] + 1)
        batch["seen"] = True
        return y

    fast = run.graphed(step)
    return lambda n: (fast(batch := {"x": run.rand()}), batch)


@gets("Have the bodies only compute")
def draw_in_a_body(run):
    def step(x):
        noise = torch.rand_like(x)
        return gr.cond(x.sum() > 0, lambda: x + (noise if run.followed else torch.rand_like(x)), lambda: x * 2)

    return each_call(run, step)


@gets("Make that value a tensor")
def numbers_from_bodies(run):
    def step(x):
        value = (lambda number: x.new_full((), number)) if run.followed else float
        return x * gr.cond(x.sum() > 0, lambda: value(1), lambda: value(2))

    return each_call(run, step)


# Padding


def padded(run, function, sizes=(4,), **options):
    return run.graphed(function, buckets=gr.Buckets({"batch": sizes}, {"x": "batch _"}, "batch _", **options))


@gets("Mask the padding out inside")
def padding_that_counts(run):
    fast = padded(run, lambda x: x - x.amax(0), fill={"x": -99.0 if run.followed else 99.0})
    return lambda n: fast(run.rand())


@gets("Return the scores")
def automatic_padding_of_whole_numbers(run):
    fast = run.graphed(lambda x: x.cos() if run.followed else x.cos().argmax(1), buckets="auto")
    return lambda n: fast(run.rand(n + 17, 4)).argmax(1) if run.followed else fast(run.rand(n + 17, 4))


@gets("Call the model with use_cache=False")
def padding_of_a_returned_cache(run):
    def model(x, use_cache):
        return x * 2, SimpleNamespace(layers=[SimpleNamespace(keys=x + 1)]) if use_cache else None

    fast = run.graphed(model, buckets="auto")
    return lambda n: fast(run.rand(n + 17, 4), use_cache=not run.followed)[0]


@gets("Add a larger bucket")
def beyond_the_buckets(run):
    fast = padded(run, lambda x: x * 2, (2, 4) if run.followed else (2,))
    return lambda n: fast(run.rand())


@gets("Pad the arguments yourself")
def padding_and_control_flow(run):
    def step(x):
        return gr.cond(x.sum() > 0, lambda: x + 1, lambda: x * 2)

    fast = run.graphed(step) if run.followed else padded(run, step)
    return lambda n: fast(nn.functional.pad(run.rand(), (0, 0, 0, 1)))[:3] if run.followed else fast(run.rand())


@gets("Pass a clone() of that argument")
def padded_argument_that_is_state(run):
    state = run.rand()
    fast = padded(run, lambda x: (state.add_(1), x * 2)[1])
    return lambda n: fast(state.clone() if run.followed else state)


@gets("Choose a fill whose derivatives are finite")
def padding_with_no_derivative(run):
    weight = run.rand(4).abs().requires_grad_()
    fast = padded(run, lambda x: (x * weight).sqrt(), fill={"x": float(run.followed)})
    return lambda n: torch.autograd.grad(fast(run.rand().abs()).sum(), weight)


@gets("Let it warm up on real calls")
def eager_function_in_a_dry_run(run):
    double = gr.eager(lambda x: x * 2)
    fast = padded(run, lambda x: double(x + 1) + 1)
    return lambda n: fast(run.rand(4 if run.followed else 3, 4))
