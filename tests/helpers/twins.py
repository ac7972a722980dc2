"""Comparing a function of any array library with its graphed twin. Importing this does not import PyTorch."""

import contextlib
import linecache
import threading
import warnings

import numpy as np
import pytest

import graphreplay as gr

CALLS = 8
BLAMED = "# blamed"


def on_host(value):
    if isinstance(value, dict):
        return {key: on_host(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [on_host(each) for each in value]
    if hasattr(value, "copy_to_host"):
        return value.copy_to_host()
    if hasattr(value, "cpu"):
        return (value.detach() if hasattr(value, "requires_grad") else value).cpu().numpy()
    return value.get() if hasattr(value, "get") else value


def assert_same(got, want):
    if isinstance(want, list | tuple | dict):
        assert len(got) == len(want)
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_same(got[key], want[key])
        return
    assert type(got) is type(want)
    np.testing.assert_array_equal(on_host(got), on_host(want), strict=True)


class Twins:
    """`build()` returns a function and its state. `make(generator)` returns a call's arguments."""

    def __init__(self, build, make, **options):
        (self.plain, self.plain_state), (function, self.state) = build(), build()
        self.fast, self._make, self._seed = gr.graphed(function, **options), make, 0
        self._results = []

    @classmethod
    def of(cls, function, make, **options):
        return cls(lambda: (function, ()), make, **options)

    @property
    def report(self):
        return gr.report(self.fast)

    def change(self, change):
        change(self.plain_state), change(self.state)

    def call(self):
        self._seed += 1
        given, others = (self._make(np.random.default_rng(self._seed)) for _ in range(2))
        want, got = self.plain(*others), self.fast(*given)
        assert_same([got, given, self.state], [want, others, self.plain_state])
        for earlier in self._results[-2:]:
            assert_same(*earlier)
        self._results.append((got, want))
        return got, given

    def replays(self, calls=CALLS):
        with warnings.catch_warnings():
            warnings.simplefilter("error", gr.FallbackWarning)
            for _ in range(calls - 2):
                self.call()
            before = self.report
            self.call()
            last = self.call()
        assert (self.report.captures, self.report.replays) == (before.captures, before.replays + 2), self.report
        return last

    def stays_right(self, calls=CALLS):
        """For programs that may replay or not: the calls must agree, and running plainly needs a reason."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", gr.FallbackWarning)
            for _ in range(calls):
                self.call()
        assert self.report.replays or self.report.reasons, self.report

    def falls_back(self, kind, *words, blamed=True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(CALLS):
                self.call()
        report = self.report
        assert ([reason.kind for reason in report.reasons], report.replays) == ([kind], 0), report
        assert sum(each.category is gr.FallbackWarning for each in caught) == 1
        (reason,) = report.reasons
        assert all(word in reason.message for word in words), reason
        assert not blamed or linecache.getline(reason.file, reason.line).rstrip().endswith(BLAMED), reason
        assert gr.current_stream() == 0


@contextlib.contextmanager
def threads(count):
    """With a second one, a capture cannot have CUDA reject work on the default stream."""
    stop = threading.Event()
    others = [threading.Thread(target=stop.wait) for _ in range(count - 1)]
    for thread in others:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in others:
            thread.join()


def numba_cuda():
    if pytest.importorskip("numba_cuda").__version__.startswith("0.30") and not hasattr(np, "row_stack"):
        pytest.skip(f"numba-cuda 0.30 cannot compile beside NumPy {np.__version__}", allow_module_level=True)
    return pytest.importorskip("numba.cuda")
