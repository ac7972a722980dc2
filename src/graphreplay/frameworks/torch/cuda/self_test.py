"""Testing what a capture assumes of PyTorch, once, where its release has never run our GPU tests."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from graphreplay.driver import devices, streams
from graphreplay.frameworks.torch import private
from graphreplay.frameworks.torch.cuda import allocator
from graphreplay.frameworks.torch.cuda.current_stream import using_stream
from graphreplay.frameworks.torch.cuda.pools import PrivatePool
from graphreplay.frameworks.torch.cuda.stream_capture import SeededCapture, random_queue
from graphreplay.graph import cleanup
from graphreplay.graph.handles import private_stream

_SIZE = 256


class Faults(NamedTuple):
    """For each assumption, how it failed."""

    capture: str | None = None  # nothing is captured
    random: str | None = None  # nothing is captured that may draw random numbers
    history: str | None = None  # no pass runs


def faults(device: int) -> Faults:
    return Faults() if private.IS_TESTED_ON_GPU else run(device)


@functools.cache
def run(device: int) -> Faults:
    with (
        cleanup.deferred(),
        devices.on_device(device),
        streams.relaxed(),
        private_stream(device) as stream,
        using_stream(device, stream),
        random_queue(device).lock,
    ):
        test = _SelfTest(device, stream)
        if capture := _fault(test.replays, "a small graph did not replay in memory of its own"):
            return Faults(capture, capture, capture)
        return Faults(
            random=_fault(test.draws, "a replay did not draw the random numbers of a plain call"),
            history=_fault(test.lists_temporaries, "the allocator's history left out a temporary"),
        )


def _fault(holds: Callable[[], bool], failure: str) -> str | None:
    try:
        if holds():
            return None
    except torch.OutOfMemoryError:
        raise  # says nothing about the release, and so is not remembered
    except Exception as error:
        failure += f" ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
    return f"PyTorch {torch.__version__} failed a self-test: {failure}"


class _SelfTest:
    """It leaves the user's generators alone."""

    def __init__(self, device: int, stream: int) -> None:
        self._device, self._stream, self._place = device, stream, torch.device("cuda", device)

    @contextlib.contextmanager
    def _captured(
        self, work: Callable[[], torch.Tensor], *generators: torch.Generator
    ) -> Iterator[tuple[Callable[[], torch.Tensor], PrivatePool]]:
        pool = PrivatePool(self._device)
        with contextlib.closing(SeededCapture(self._device, pool, generators)) as stream_capture:
            stream_capture.begin(self._stream, "thread_local")
            try:
                result = work()
            finally:
                stream_capture.end()
            launch = stream_capture.instantiate()

            def replay() -> torch.Tensor:
                launch(self._stream)
                return result

            try:
                yield replay, pool
            finally:
                streams.synchronize(self._stream)

    def replays(self) -> bool:
        x = torch.zeros(_SIZE, dtype=torch.int32, device=self._place)
        with self._captured(lambda: x + x + x) as (replay, pool):
            x.fill_(2)
            result, later = replay(), x + x
            is_right = result.tolist() == [6] * _SIZE
            if not allocator.is_native():
                return is_right
            segments = pool.measure()
            return (
                is_right
                and segments.around(result.data_ptr()) is not None
                and segments.around(later.data_ptr()) is None
            )

    def draws(self) -> bool:
        ours, twin = (torch.Generator(self._place).manual_seed(1) for _ in range(2))

        def draw(generator: torch.Generator) -> torch.Tensor:
            return torch.rand(_SIZE, generator=generator, device=self._place)

        with self._captured(functools.partial(draw, ours), ours) as (replay, _):
            got = [replay().tolist(), replay().tolist(), draw(ours).tolist()]
        return got == [draw(twin).tolist() for _ in got]

    def lists_temporaries(self) -> bool:
        if not allocator.is_native():
            return True
        with private.allocator_history():
            usage = allocator.PeakMemoryFromHistory(self._device)
            usage.measure(lambda: [torch.empty(_SIZE, dtype=torch.uint8, device=self._place).numel() for _ in range(2)])
            return usage.peaks() == [_SIZE]
