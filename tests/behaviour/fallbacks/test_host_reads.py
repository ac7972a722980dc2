"""A read of a device value that no capture can follow falls back. Sending a constant to the device does not."""

import numpy as np
import pytest
import torch
from helpers import CALLS, kinds

import graphreplay as gr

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
    pair(READS[name]).falls_back("host_read", calls=16, blamed=False)
    assert "__index__" not in vars(torch.Tensor) and "__float__" not in vars(torch.Tensor)


def test_cpu_scalars_in_an_index_list(pair, device, rand):
    twins = pair(lambda x, picks: x[:, [picks[0], picks[1]]])
    kind = "cpu_tensor" if device == "cuda" else "host_read"
    twins.falls_back(kind, lambda: (rand(), tuple(torch.randint(4, (2,)))), calls=16, blamed=False)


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


def test_sizes_read_from_a_tensor(twins, device):
    def build():
        cuts = torch.tensor([1])
        return lambda x: (x + 1).tensor_split(cuts), cuts

    both = twins(build)
    with pytest.warns(gr.FallbackWarning, match="tensor_split"):
        for call in range(CALLS):
            both.change(lambda cuts, call=call: cuts.fill_(call % 3))
            both.call()
    assert kinds(both.fast) == ["cpu_tensor" if device == "cuda" else "host_read"]


HOST_READS = {
    "item": lambda x: x * float(str(x.max().item())),  # blamed
    "float": lambda x: x * len({float(x[0, 0])}),  # blamed
    "tolist": lambda x: x * len(str(x.tolist())),  # blamed
    "complex": lambda x: x * complex(x[0, 0]),  # blamed
    "format": lambda x: x * len(f"{x[0, 0]:.1f}"),  # blamed
    "tensor of tensors": lambda x: torch.tensor([x[0, 0], x[1, 1]], device=x.device),  # blamed
}
DYNAMIC_SHAPES = {
    "mask": lambda x: x[x > 0],  # blamed
    "nonzero": lambda x: x.relu().nonzero(),  # blamed
    "where": lambda x: torch.where(x > 0),  # blamed
    "masked_select": lambda x: x.masked_select(x > 0).sum(),  # blamed
    "unique": lambda x: x.round().unique(),  # blamed
    "bincount": lambda x: x.abs().long().flatten().bincount(),  # blamed
    "repeat_interleave": lambda x: x[0].repeat_interleave(x[1].abs().long() + 1),  # blamed
}


@pytest.mark.parametrize("name", HOST_READS)
def test_host_reads(pair, name):
    pair(HOST_READS[name]).falls_back("host_read")


@pytest.mark.parametrize("name", ["item", "float"])
def test_host_reads_in_inference_mode(pair, name):
    with torch.inference_mode():
        pair(HOST_READS[name]).falls_back("host_read")


def test_a_read_through_numpy(pair):
    pair(lambda x: x * float(np.median(x.cpu().numpy()))).falls_back("host_read", blamed=False)


def test_a_read_through_repr(pair, device):
    # PyTorch formats a tensor with dispatch modes off, so on a GPU it is CUDA that rejects the read.
    pair(lambda x: (x + 1, repr(x))).falls_back("capture_failed" if device == "cuda" else "host_read", blamed=False)


@pytest.mark.parametrize("name", DYNAMIC_SHAPES)
def test_shapes_that_depend_on_values(pair, name):
    pair(DYNAMIC_SHAPES[name]).falls_back("dynamic_shape")


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x * torch.tensor(0.5, device=x.device), id="scalar"),
        pytest.param(lambda x: x + x.new_tensor([1, 2, 3, 4]), id="new_tensor"),
        pytest.param(lambda x: torch.tensor([[1.0, 2, 3, 4]] * 3, device=x.device).add_(x), id="written in place"),
        pytest.param(lambda x: x.clone().index_fill_(0, torch.as_tensor([0, 2], device=x.device), 9), id="indices"),
    ],
)
def test_a_literal_becomes_a_constant(pair, function):
    pair(function).replays()


def test_a_host_read_that_is_skipped_under_capture(pair):
    def validated(x):
        if not torch.cuda.is_current_stream_capturing() and x.isnan().any():
            raise ValueError("NaN")
        return x + 1

    both = pair(validated)
    both.plain = lambda x: x + 1
    both.replays()
