"""PyTorch's ops in the bodies of conditional nodes."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from graphreplay.driver import streams
from graphreplay.errors import CaptureError
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.brancher import ConditionalNode, TensorBrancher, Tensors
from graphreplay.frameworks.torch.cuda import allocator
from graphreplay.frameworks.torch.cuda.current_stream import using_stream
from graphreplay.frameworks.torch.cuda.framework import refusing_random_ops
from graphreplay.frameworks.torch.cuda.pools import PrivatePool, prepare_libraries
from graphreplay.graph.conditional import Conditional
from graphreplay.graph.launch_queue import CaptureQueue, queue_for
from graphreplay.graph.manual import Graph
from graphreplay.graph.session import innermost_capture

BodyContext = Callable[[int], contextlib.AbstractContextManager[object]]  # entered in each body, given its stream


class CudaNode:
    """Goes onto the current stream. A body has a stream of its own, whose memory PyTorch's capture does not route."""

    def __init__(
        self,
        queue: CaptureQueue,
        pool: PrivatePool,
        choice: torch.Tensor,
        branches: int | None,
        limit: int | None,
        body_context: BodyContext,
    ) -> None:
        self._device, self._body_pool, self._body_context = queue.device, pool.body_pool(), body_context
        outer, self._depth = private.current_raw_stream(queue.device), 0
        while streams.capture_status(queue.body_stream(self._depth)) != "none":
            self._depth += 1
        self.stream = queue.body_stream(self._depth)
        self._left = None if limit is None else torch.full((), limit, dtype=torch.int64, device=choice.device)
        counter = 0 if self._left is None else self._left.data_ptr()
        self._node = Conditional(queue.device, outer, branches, choice.data_ptr(), choice.itemsize, counter)
        self.body_graphs = self._node.body_graphs

    @contextlib.contextmanager
    def body(self, index: int) -> Iterator[None]:
        routing = contextlib.nullcontext() if self._depth else self._body_pool.allocating()
        stream = self.stream
        with routing, using_stream(self._device, stream), self._node.body(index, stream), self._body_context(stream):
            yield

    def again(self, flag: torch.Tensor) -> None:
        self._node.again(self.stream, flag.data_ptr())


class ManualBrancher(TensorBrancher):
    """Under a manual capture, which does not check what Python does."""

    def __init__(self, device: torch.device) -> None:
        graph = innermost_capture()
        if not isinstance(graph, Graph):
            raise CaptureError("cond, switch and while_loop can be captured only by graphed, Graph and StaticGraph.")
        if (obstacle := allocator.obstacle(device.index)) is not None:
            raise CaptureError(f"cond, switch and while_loop cannot be captured: {obstacle.message}. {obstacle.fix}")
        self.device, self._pool = device, PrivatePool.of(graph.pool, device.index)
        # Bodies that share a stream share its cuBLAS workspace, so each captured stream gets its own.
        self._queue = queue_for(device.index, graph._stream)

    def open_node(self, choice: torch.Tensor, branches: int | None, limit: int | None) -> ConditionalNode:
        why = "the body of a conditional node cannot do"
        node = CudaNode(self._queue, self._pool, choice, branches, limit, lambda _: refusing_random_ops(why))
        with streams.relaxed():
            prepare_libraries(self._queue.device, node.stream)
        return ConditionalNode(node.body, node.again)

    def check_values(self, values: Tensors) -> None:
        if torch.is_grad_enabled() and any(each.requires_grad for each in values):
            raise CaptureError("No gradient can pass through a captured cond, switch or while_loop.")
