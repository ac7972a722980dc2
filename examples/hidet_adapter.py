"""Add support for another array library, hidet, with an adapter. Then graph a network that uses hidet's tensors.

Needs hidet, a GPU and nvcc: python examples/hidet_adapter.py
"""

import contextlib
import sys
import time

import hidet
import numpy as np
import torch
from hidet.ffi import runtime_api
from hidet.runtime import storage

import graphreplay as gr
from graphreplay.adapters import Adapter, Layout, register


class HidetAdapter(Adapter):
    array_type = hidet.Tensor
    packages = ("hidet",)
    # These modules are not guarded. hidet.graph.nn is left out, because its objects hold the weights.
    internals = (
        *(f"hidet.{name}" for name in ("backend", "cuda", "drivers", "ffi", "ir", "option", "runtime", "utils")),
        *(f"hidet.graph.{name}" for name in ("operator", "ops", "tensor")),
    )

    def layout(self, array):
        if array.storage is None or not array.device.is_cuda():
            return None
        shape = [int(size) for size in array.shape]
        return Layout.dense(array.storage.addr, shape, np.dtype(array.dtype.name), array.device.id)

    def allocate(self, size):
        block = storage.Storage.new("cuda", size)
        return block.addr, block

    def view(self, layout, owner):
        device = hidet.device("cuda", layout.device)
        size = int(np.prod(layout.shape)) * layout.dtype.itemsize
        return hidet.Tensor(layout.shape, layout.dtype.name, device, storage_of(device, layout.address, size, owner))

    def current_stream(self):
        if runtime_api.get_use_torch_cuda_stream():
            return torch.cuda.current_stream().cuda_stream
        return runtime_api.get_current_cuda_stream() or 0

    @contextlib.contextmanager
    def using_stream(self, stream):
        follows_torch = runtime_api.get_use_torch_cuda_stream()
        runtime_api.use_torch_cuda_stream(False)
        own = self.current_stream()
        runtime_api.set_current_cuda_stream(stream)
        try:
            yield
        finally:
            runtime_api.set_current_cuda_stream(own)
            runtime_api.use_torch_cuda_stream(follows_torch)

    def capturing(self, allocate, keep):
        return storage.memory_pool(GraphMemory(allocate))

    def objection(self, name):
        if name == "hidet.runtime.storage.Storage._convert":
            return "host_read", "it moves a hidet tensor between devices", "Move it outside the graphed function."
        if name == "hidet.graph.tensor.Tensor.__dlpack__":
            return "other_stream", "hidet shares a tensor, which uses the default stream", "Compile all its ops."
        return None


class GraphMemory:
    """Takes the place of hidet's memory pool during a capture."""

    def __init__(self, allocate):
        self._allocate = allocate
        self.memory_api = storage.current_memory_pool("cuda").memory_api

    def malloc(self, size):
        block = self._allocate(size)
        return storage_of(self.memory_api.device, block.address, size, block)


def storage_of(device, address, size, owner):
    # The handler frees nothing. It only keeps the owner alive.
    return storage.Storage(device, address, size, free_handler=lambda _: owner)


class Gate(hidet.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        for _ in range(4):
            x = hidet.ops.tanh(x * self.weight)
        return x


def main():
    register(HidetAdapter())
    hidet.option.execution_mode("compilation")  # Otherwise it hands some ops to PyTorch.
    generator = np.random.default_rng(0)

    def sample():
        return hidet.asarray(generator.standard_normal((16, 64), np.float32)).cuda()

    model = Gate(sample())
    fast, seconds = gr.graphed(model, strict=True), {}
    for step in range(20):
        if step == 10:
            model.weight = sample()
        x, results = sample(), []
        for name, function in (("plain", model), ("graphed", fast)):
            start = time.perf_counter()
            results.append(function(x).cpu().numpy())
            seconds[name] = time.perf_counter() - start
        if not np.array_equal(*results):
            sys.exit(f"The results of step {step} differ.")
    print(report := gr.report(fast))
    if report.captures != 2 or report.replays < 15:
        sys.exit("The calls did not replay.")
    print("The last call took " + " and ".join(f"{each * 1e6:,.0f} us {name}" for name, each in seconds.items()) + ".")


if __name__ == "__main__":
    main()
