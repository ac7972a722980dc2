"""Other libraries' spellings, as thin shims. `docs/migrating.md` lists the differences."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from graphreplay.errors import CaptureError, GraphError, InputError
from graphreplay.function.options import Options
from graphreplay.function.phases import CUDAGraphState
from graphreplay.function.wrapper import Graphed, wrap
from graphreplay.graph.handles import device_index, private_stream
from graphreplay.graph.manual import Graph, capture, is_supported
from graphreplay.graph.pool import Pool
from graphreplay.graph.static import StaticGraph

__all__ = [
    "CUDAGraph",
    "CUDAGraphState",
    "CUDAGraphWrapper",
    "CudaGraph",
    "CudaGraphCapture",
    "CudaGraphCreationError",
    "cudagraph_wrap",
    "graph",
    "graph_pool_handle",
    "is_cuda_graph_supported",
]

_Path = str | os.PathLike[str] | None


# Chameleon


def _options(warmup_iter: int, debug_dump_path: _Path) -> Options:
    if type(warmup_iter) is not int or warmup_iter < 0:
        raise InputError(f"warmup_iter must be a whole number, 0 or more, not {warmup_iter!r}.")
    if debug_dump_path is None:
        return Options(warmup=warmup_iter)
    path = Path(debug_dump_path).absolute() if isinstance(debug_dump_path, str | os.PathLike) else None
    if path is None or path.is_dir() or not path.parent.is_dir():
        raise InputError(f"debug_dump_path must name a file in a folder that exists, not {debug_dump_path!r}.")
    return Options(warmup=warmup_iter, dot_path=path)


class CUDAGraphWrapper(Graphed):
    def __init__(self, fn: Callable[..., Any], warmup_iter: int = 1, debug_dump_path: _Path = None) -> None:
        if not callable(fn):
            raise InputError(f"fn must be a function, not {fn!r}.")
        super().__init__(fn, _options(warmup_iter, debug_dump_path))


def cudagraph_wrap(fn: Callable[..., Any] | None = None, warmup_iter: int = 1, debug_dump_path: _Path = None) -> Any:
    """`graphed`, with `warmup_iter` for `warmup`. Each new graph is written to `debug_dump_path` as DOT."""
    options = _options(warmup_iter, debug_dump_path)
    return (lambda target: wrap(target, options)) if fn is None else wrap(fn, options)


# PaddlePaddle

is_cuda_graph_supported = is_supported


def graph_pool_handle() -> Pool:
    return Pool()


class CUDAGraph:
    def __init__(self, place: Any = None, mode: str = "thread_local") -> None:
        self.graph = Graph(place, mode)
        self.replay, self.reset, self.capture_end = self.graph.replay, self.graph.reset, self.graph.end

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str | None = None) -> None:
        self.graph.begin(pool, None, capture_error_mode)

    def pool(self) -> Pool:
        return self.graph.pool


def graph(
    cuda_graph: CUDAGraph | Graph, pool: Pool | None = None, stream: Any = None, capture_error_mode: str | None = None
) -> contextlib.AbstractContextManager[int]:
    return capture(
        cuda_graph.graph if isinstance(cuda_graph, CUDAGraph) else cuda_graph, pool, stream, capture_error_mode
    )


# hidet

CudaGraphCreationError = CaptureError


class CudaGraph(StaticGraph):
    def __init__(self, f_create_inputs: Callable[..., Any], f_run: Callable[..., Any], ref_objs: Iterable[Any] = ()):
        super().__init__(f_create_inputs, f_run, ref_objs)


class CudaGraphCapture:
    """Captures the block on a stream of its own, whose handle is `stream`."""

    def __init__(self) -> None:
        self._device = device_index(None)
        self._graph: Graph | None = None
        self.stream: int | None = None

    def __enter__(self) -> Self:
        if self.stream is not None:
            raise GraphError("This capture is already under way.")
        self._graph = Graph(self._device)
        with contextlib.ExitStack() as exits:
            stream = exits.enter_context(private_stream(self._device))
            self.stream = exits.enter_context(capture(self._graph, stream=stream))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        captured, self._graph, self.stream = self._graph, None, None
        self._exits.__exit__(*error)
        self._graph = captured if error[0] is None else None

    def instantiate(self) -> Graph:
        """The captured graph, ready to `replay()`."""
        if self._graph is None or self.stream is not None:
            raise CudaGraphCreationError(
                "Nothing has been captured. Complete a `with CudaGraphCapture():` block first."
            )
        return self._graph
