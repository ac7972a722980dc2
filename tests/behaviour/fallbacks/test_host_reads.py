"""Values that PyTorch reads on the host with no op to show for it."""

import numpy as np
import pytest
import torch

READS = {
    "index list": lambda x: x[:, [x[0].argmax(), x[0].argmin()]],
    "nested index list": lambda x: x[[[x[:, 0].argmax()], [x[:, 1].argmax()]], :],
    "assignment": lambda x: (y := x.clone(), y.__setitem__(([x[:, 0].argmax()],), 0))[0],
    "LongTensor": lambda x: x + torch.LongTensor([x.argmax()]).to(x.device),
    "Tensor": lambda x: x + torch.Tensor([x[0, 0]]).to(x.device),
    "new": lambda x: x + x.new([x[0, 0]]),
    "tensor": lambda x: x + torch.tensor([x[0, 0]], device=x.device),
}


@pytest.mark.parametrize("name", READS)
def test_tensors_in_a_list(pair, name):
    pair(READS[name]).stays_right(calls=16)
    assert "__index__" not in vars(torch.Tensor) and "__float__" not in vars(torch.Tensor)


def test_cpu_scalars_in_an_index_list(pair, rand):
    twins = pair(lambda x, picks: x[:, [picks[0], picks[1]]])
    twins.stays_right(lambda: (rand(), tuple(torch.randint(4, (2,)))), calls=16)


@pytest.mark.parametrize(
    "function",
    [lambda x: x[:, [2, 0]], lambda x: x + torch.Tensor([1.0, 2, 3, 4]).to(x.device)],
    ids=["index", "legacy"],
)
def test_lists_of_plain_numbers_replay(pair, function):
    pair(function).replays()


@pytest.mark.parametrize("upload", [torch.tensor, lambda array, device: torch.from_numpy(array).to(device, copy=True)])
def test_a_host_array_that_the_call_goes_on_to_change(pair, device, upload):
    def step(x):
        mask = np.zeros(4, np.float32)
        for index in range(3):
            mask[index] = 1
            x = x + upload(mask, device=device)
        return x

    pair(step).replays()
