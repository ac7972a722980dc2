"""Each rank's side of the distributed tests. Run it under torchrun, with the device type as its argument."""

import copy
import datetime
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import graphreplay as gr

DEVICE = sys.argv[1]
BACKEND = "rehearsal" if DEVICE == "cpu" else "cuda"
STEPS = 16
SCENARIOS = []
# Graphs that are still alive must not hang the teardown.
wrappers = []


def scenario(*kinds):
    """The kind of reason that the ranks report, or None if they replay. With two, the first is rank 0's."""

    def register(loop):
        SCENARIOS.append((loop, kinds))
        return loop

    return register


def network():
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 4)
    return nn.Sequential(*layers).to(DEVICE)


def batches(rows=lambda step: 6, steps=STEPS):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return (torch.randn(rows(step), 4, generator=generator).to(DEVICE) for step in range(steps))


def read_as_text(value):
    """No capture can follow this."""
    return float(str(value.item()))


def stepper(model, after=lambda loss: loss):
    optimizer = gr.capturable(torch.optim.AdamW(model.parameters(), 0.01))

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return after(loss.detach())

    return step


def train(model, step, **options):
    for x in batches(**options):
        yield step(x), model.state_dict(), [each.grad for each in model.parameters()]


@scenario(None)
def collectives(wrap):
    size = dist.get_world_size()

    def exchange(x):
        total, first = x * 2, x.sin()
        work = dist.all_reduce(total, async_op=True)
        dist.broadcast(first, 0)
        parts, joined = [torch.empty_like(x) for _ in range(size)], x.new_empty(size * len(x), 4)
        dist.all_gather(parts, x + 1)
        dist.all_gather_into_tensor(joined, x.cos())
        work.wait()
        dist.all_reduce(x, dist.ReduceOp.MAX)
        return total + first, parts, joined * 2

    fast = wrap(exchange)
    for x in batches():
        yield fast(x), x


@scenario(None)
def parallel_inside_a_step(wrap):
    model = DistributedDataParallel(network())
    step = stepper(model)
    yield from train(model, wrap(step))
    # The reducer still works after a capture.
    yield from train(model, step, steps=2)


@scenario(None)
def gradients_as_bucket_views(wrap):
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    yield from train(model, wrap(stepper(model)))


@scenario(None)
def parallel_around_a_module(wrap):
    model = DistributedDataParallel(wrap(network()))
    yield from train(model, stepper(model))


@scenario(None)
def accumulation_without_syncing(wrap):
    model = DistributedDataParallel(network())
    optimizer = gr.capturable(torch.optim.SGD(model.parameters(), 0.1))

    def step(x):
        optimizer.zero_grad()
        with model.no_sync():
            model(x[:3]).square().mean().backward()
        model(x[3:]).square().mean().backward()
        optimizer.step()

    yield from train(model, wrap(step))


@scenario(None)
def ranks_capture_at_different_times(wrap):
    model = DistributedDataParallel(network())
    yield from train(model, wrap(stepper(model)), rows=lambda step: 6 + (step > 8) * dist.get_rank(), steps=2 * STEPS)


@scenario(None, "host_read")
def one_rank_falls_back_after_its_collectives(wrap):
    model = DistributedDataParallel(network())
    yield from train(model, wrap(stepper(model, read_as_text if dist.get_rank() else torch.neg)))


@scenario(None, "host_read")
def one_rank_fails_in_the_backward_pass(wrap):
    model = DistributedDataParallel(network(), bucket_cap_mb=1e-5)
    if dist.get_rank():
        model.module[0].weight.register_hook(lambda gradient: gradient / read_as_text(gradient.norm()))
    yield from train(model, wrap(stepper(model)))


@scenario("host_read")
def every_rank_fails_in_the_backward_pass(wrap):
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    model.module[0].weight.register_hook(lambda gradient: gradient / read_as_text(gradient.norm()))
    yield from train(model, wrap(stepper(model)))


@scenario("collective")
def parallel_without_its_backward_pass(wrap):
    model = DistributedDataParallel(network())
    yield from train(model, stepper(wrap(model)))


@scenario("collective")
def unused_parameters(wrap):
    model = DistributedDataParallel(network(), find_unused_parameters=True)
    yield from train(model, wrap(stepper(model)))


@scenario("collective")
def a_barrier(wrap):
    fast = wrap(lambda x: (x + 1, dist.barrier()))
    yield from map(fast, batches())


@scenario("collective")
def fully_sharded(wrap):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(), mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    fast = wrap(lambda x: (loss := model(x).square().mean()).backward() or loss.detach())
    yield from map(fast, batches())


def play(loop, wrap):
    torch.manual_seed(0)
    return [copy.deepcopy(value) for value in loop(wrap)]


def wrap(function):
    wrappers.append(gr.graphed(function, backend=BACKEND))
    return wrappers[-1]


def main():
    warnings.simplefilter("ignore", gr.FallbackWarning)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl", timeout=datetime.timedelta(seconds=60))
    for loop, kinds in SCENARIOS:
        torch.testing.assert_close(play(loop, wrap), play(loop, lambda function: function), rtol=0, atol=0)
        report, kind = gr.report(wrappers[-1]), kinds[-1] if dist.get_rank() else kinds[0]
        assert [reason.kind for reason in report.reasons] == [kind] * (kind is not None), f"{loop.__name__}: {report}"
        assert kind or report.replays > 2 * report.eager_calls, f"{loop.__name__}: {report}"
        print(f"rank {dist.get_rank()}: {loop.__name__} holds", flush=True)
    if DEVICE == "cpu":
        # Gloo's thread may still be freeing the last collective's tensors, which aborts a process that is exiting.
        dist.barrier()
    dist.destroy_process_group()
    print("torn down", flush=True)


main()
