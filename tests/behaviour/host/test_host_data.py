"""NumPy arrays and CPU tensors as arguments, state and results."""

import math

import numpy as np
import pytest
import torch
from helpers.outcomes import expect_fallbacks
from torch import nn

import graphreplay as gr


def observation():
    return np.random.randn(4, 8).astype(np.float32)


MOVES = {
    "as_tensor": lambda array, device: torch.as_tensor(array, device=device),
    "from_numpy": lambda array, device: torch.from_numpy(array).to(device),
    "tensor": lambda array, device: torch.tensor(array, dtype=torch.float64, device=device),
    "Tensor": lambda array, device: torch.Tensor(array).to(device),
    "FloatTensor": lambda array, device: torch.FloatTensor(array.reshape(1, -1)).to(device),
    "with NumPy's arithmetic": lambda array, device: torch.from_numpy((array[1:] - 0.5) / array.std()).to(device),
    "with ops on the host": lambda array, device: torch.from_numpy(array).double().div_(2).unsqueeze(0).to(device),
    "converted": lambda array, device: torch.tensor(np.asarray(array, dtype=np.float64)).to(device),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_numpy_argument_is_moved_in_each_replay(twins, device, move):
    pair = twins(lambda: (lambda array: move(array, device).tanh().cpu().numpy(), None), lambda: (observation(),))
    pair.replays()
    assert pair.report.captures == 1


def test_the_caller_may_reuse_its_array_at_once(graphed, device):
    fast, array, results = graphed(lambda x: torch.as_tensor(x, device=device) * 2), observation(), []
    for value in range(12):
        array[:] = value
        results.append(fast(array))
    assert [each.unique().tolist() for each in results] == [[2 * value] for value in range(12)]
    assert gr.report(fast).replays == 10


def rebind(state):
    state.array = observation()


def overwrite(state):
    state.array[:] = observation()


@pytest.mark.parametrize("change", [rebind, overwrite])
def test_a_numpy_array_in_the_state_may_change(stateful, change):
    pair = stateful(lambda state, x: x + torch.from_numpy(state.array).to(x.device), lambda: {"array": observation()})
    for _ in range(16):
        pair.change(change)
        pair.call()
    assert pair.report.captures == 1
    assert pair.report.replays >= 10


def writing(array, device):
    array[0] = 0
    return torch.as_tensor(array, device=device) * 2


def writing_through_a_tensor(array, device):
    return torch.from_numpy(array).mul_(2).to(device) + 1


@pytest.mark.parametrize(
    "use", [writing, writing_through_a_tensor, lambda x, device: torch.tensor(x[x > 0], device=device) * 2]
)
def test_other_uses_of_a_numpy_argument_run_plainly(twins, device, use):
    pair = twins(lambda: (lambda array: use(array, device), None), lambda: (observation(),))
    with expect_fallbacks(maybe=["host_array", "cpu_tensor", "changing_signature"]):
        for _ in range(16):
            pair.call()
    assert pair.report.reasons
    assert not pair.report.replays


def test_a_numpy_argument_that_never_changes_can_be_used_in_any_way(twins, rand):
    sizes = np.array([1, 3])
    twins(lambda: (lambda x, sizes: x[: int(np.median(sizes))] * 2, None), lambda: (rand(), sizes)).replays()


def copying(batch, device):
    return torch.empty(4, 8, device=device).copy_(batch) + 1


ON_THE_CPU = {
    "to": lambda batch, device: batch.to(device) * 2,
    "returned as it is moved": lambda batch, device: (batch + 1).to(device, torch.float16, non_blocking=True),
    "copy_": copying,
    "views": lambda batch, device: [each.to(device) * 2 for each in batch.data.t()[1:].chunk(2)],
    "scalar": lambda batch, device: torch.ones(3, device=device, dtype=torch.float16) * batch[0, 0] / batch[1, 1],
    "item": lambda batch, device: batch.to(device) * batch[0, 0].item(),
    "index": lambda batch, device: torch.arange(8.0, device=device)[batch.argmax(1)],
    "results on both": lambda batch, device: (batch.to(device) * 2, batch.sum(0), torch.ones(2)),
}


@pytest.mark.parametrize("use", ON_THE_CPU.values(), ids=ON_THE_CPU)
def test_a_cpu_tensor_argument_is_read_in_each_replay(twins, device, use):
    pair = twins(lambda: (lambda batch: use(batch, device), None), lambda: (torch.randn(4, 8),))
    pair.replays()
    assert pair.report.captures == 1


def test_a_cpu_tensor_in_the_state_is_read_in_each_replay(stateful):
    pair = stateful(lambda state, x: (x - state.mean.to(x.device)) * state.mean[0], lambda: {"mean": torch.randn(8)})
    pair.follows(lambda state: state.mean.add_(1))
    assert pair.report.captures == 1


def test_a_training_step_moves_its_batch(twins, device):
    def build():
        model = nn.Linear(8, 3).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(batch):
            x, labels = (each.to(device) for each in batch)
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), labels)).backward()
            optimizer.step()
            return loss.item()

        return step, model

    twins(build, lambda: ((torch.randn(4, 8), torch.randint(3, (4,))),)).replays()


def test_a_later_backward_pass_gets_the_cpu_values_of_its_own_forward_pass(graphed, rand, device):
    for scale in (lambda x, by: x * by.to(device), lambda x, by: x * by):
        fast = graphed(scale)
        with expect_fallbacks(maybe=["cpu_tensor"]):
            for _ in range(6):
                pairs = [(rand().requires_grad_(), torch.randn(())) for _ in range(2)]
                for (x, by), y in zip(pairs, [fast(*each) for each in pairs], strict=True):
                    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, by.item()))
        assert gr.report(fast).replays or gr.report(fast).reasons


@pytest.mark.gpu
def test_pinned_memory_is_copied_before_the_call_returns():
    busy, batch, results = torch.randn(2048, 2048, device="cuda"), torch.zeros(1 << 16).pin_memory(), []
    fast = gr.graphed(lambda x: x.to("cuda") * 2, strict=True)
    for value in range(12):
        torch.cuda.synchronize()
        batch.fill_(value)
        busy @ busy
        results.append(fast(batch))
        if gr.report(fast).replays:
            batch.fill_(math.nan)
    assert [each.unique().tolist() for each in results] == [[2 * value] for value in range(12)]


def test_index_lists_and_assigned_numbers_are_constants_of_a_graph(stateful):
    def mask(state, x):
        logits = x * 2
        logits[:, state.banned] = -math.inf
        logits[0, 0] = 0
        return logits.softmax(-1), logits[[0, 2]]

    stateful(mask, lambda: {"banned": [1, 5]}).follows(lambda state: state.banned.append(6))


def test_an_eager_function_may_change_a_cpu_tensor_before_it_is_moved(stateful):
    def step(state, x):
        gr.eager(state.shift.add_)(1)
        return x + state.shift.to(x.device)

    pair = stateful(step, lambda: {"shift": torch.zeros(8)})
    with expect_fallbacks(maybe=["cpu_tensor", "eager_call"]):
        for _ in range(8):
            pair.call()
    assert pair.report.replays or pair.report.reasons


TELLING = {
    "default_convert": lambda array: torch.is_tensor(torch.utils.data.default_convert(array)),
    "interface": lambda array: hasattr(array, "__array_interface__"),
    "identity": lambda array: np.asarray(array) is array,
}


@pytest.mark.parametrize("tell", TELLING.values(), ids=TELLING)
def test_code_that_could_tell_a_stand_in_from_an_array_gets_the_array(twins, rand, tell):
    pair = twins(lambda: (lambda x, array: x + tell(array), None), lambda: (rand(), observation()))
    with expect_fallbacks(maybe=["changing_signature"]):
        for _ in range(8):
            pair.call()


def test_a_vmap_over_single_numbers_replays(pair):
    pair(lambda x: torch.vmap(lambda each: each * 0.5)(x[0])).replays()


def test_an_upload_and_a_read_need_no_copies_in_the_graph(twins, rand, device):
    weight = rand(8, 8)
    pair = twins(
        lambda: (lambda x: (torch.as_tensor(x, device=device) @ weight).cpu().numpy(), None), lambda: (observation(),)
    )
    pair.replays()
    # Rehearsal keeps the tensor whose memory the array would share, and so copies it.
    assert pair.report.graphs[0].nodes == 1 + (device == "cpu")
