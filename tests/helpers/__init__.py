"""Running a program twice, plainly and graphed, and comparing all that either call leaves behind."""

import collections
import contextlib
import io
import linecache
import random
import warnings
from collections.abc import Mapping
from types import FunctionType, MethodType

import numpy as np
import pytest
import torch
from torch import nn

import graphreplay as gr

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
CALLS = 8  # warm-up, a few more for state to settle, the capture, and replays
BLAMED = "# blamed"  # ends the line at which a fallback's reason must point

inputs = torch.Generator()


def randn(device, *shape):
    """New values on each call, drawn without touching the generators that programs use."""
    return torch.randn(shape or (3, 4), generator=inputs).to(device)


def network(device, *middle):
    """A small model whose calls need no gradients."""
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 4)).to(device).requires_grad_(False)


def counts(wrapper):
    report = gr.report(wrapper)
    return report.captures, report.replays, report.eager_calls


def kinds(wrapper):
    return [reason.kind for reason in gr.report(wrapper).reasons]


def assert_same(got, want, path="value", tolerance=None, seen=None):
    """Equal in type, structure and value; tensors also in layout. Classes are compared by name."""
    seen = {} if seen is None else seen
    assert type(got).__qualname__ == type(want).__qualname__, f"{path}: {type(got)} against {type(want)}"
    if id(want) in seen and seen[id(want)][0] is got:
        return
    seen[id(want)] = got, want
    if isinstance(want, torch.Tensor):
        _assert_same_tensor(got, want, path, tolerance)
    elif isinstance(want, np.ndarray):
        np.testing.assert_array_equal(got, want, path)
    elif (parts := _parts(want)) is not None:
        others = _parts(got)
        assert list(others) == list(parts), f"{path}: {list(others)} against {list(parts)}"
        for key, part in parts.items():
            assert_same(others[key], part, f"{path}[{key!r}]", tolerance, seen)
    elif isinstance(want, float | complex):
        assert repr(got) == repr(want), f"{path}: {got!r} against {want!r}"
    elif type(want).__eq__ is not object.__eq__:
        assert got == want, f"{path}: {got!r} against {want!r}"


def _assert_same_tensor(got, want, path, tolerance):
    assert got.requires_grad == want.requires_grad, f"{path}: requires_grad is {got.requires_grad}"
    assert got.is_inference() == want.is_inference(), f"{path}: is_inference() is {got.is_inference()}"
    if tolerance is None:
        tolerance = {torch.float16: 1e-2, torch.bfloat16: 2e-2}.get(want.dtype, 1e-5 * want.is_floating_point())
    got, want = got.detach(), want.detach()
    alike = (got.dtype, got.device, got.layout) == (want.dtype, want.device, torch.strided)
    if not (alike and torch.equal(got, want)):  # the usual case, and much quicker to establish
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{path}: {text}"
        )
    if want.layout is torch.strided and want.numel():
        strides = [[step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1] for t in (got, want)]
        assert strides[0] == strides[1], f"{path}: strides {got.stride()} against {want.stride()}"


def _parts(value):
    if isinstance(value, nn.Module):
        return {"training": value.training, **value.state_dict()}
    if isinstance(value, io.StringIO):
        return {"text": value.getvalue()}
    if isinstance(value, FunctionType | MethodType | type):
        return {"name": value.__qualname__}
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    slots = [name for name in getattr(type(value), "__slots__", ()) if hasattr(value, name)]
    return getattr(value, "__dict__", None) or {name: getattr(value, name) for name in slots} or None


@contextlib.contextmanager
def falls_back(wrapper, kind, blamed=True):
    """Inside, the wrapper must warn exactly once, for this kind of reason, and report it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    report = gr.report(wrapper)
    assert kinds(wrapper) == [kind], report
    (reason,) = report.reasons
    told = [warning for warning in caught if warning.category is gr.FallbackWarning]
    assert [str(warning.message) for warning in told] == [str(reason)]
    assert (told[0].filename, told[0].lineno) == (reason.file, reason.line)
    assert reason.fix
    if blamed:
        assert linecache.getline(reason.file, reason.line).rstrip().endswith(BLAMED), reason


class Twins:
    """Two copies of one program, of which the second is graphed.

    `build()` returns a function and the state that it uses, and is run once for each copy. A `make()` returns one
    call's arguments, as a tuple or a dict of keywords, and is also run once for each, on the same random numbers.
    """

    def __init__(self, graphed, device, build, tolerance=None, **options):
        self.device, self.tolerance = device, tolerance
        (self.plain, self.plain_state), (function, self.state) = self._twice(build, build)
        self.fast = graphed(function, **options)

    @property
    def report(self):
        return gr.report(self.fast)

    def change(self, change):
        """Apply `change(state)` to both copies."""
        self._twice(lambda: change(self.plain_state), lambda: change(self.state))

    def call(self, make=None):
        """Call both and compare results, arguments, state and generators. Returns the graphed result and arguments."""

        def run(function):
            arguments = make() if make else (randn(self.device),)
            return function(**arguments) if isinstance(arguments, dict) else function(*arguments), arguments

        want, got = self._twice(lambda: run(self.plain), lambda: run(self.fast))
        assert_same(got[0], want[0], "result", self.tolerance)
        assert_same(got[1], want[1], "arguments", self.tolerance)
        assert_same(self.state, self.plain_state, "state", self.tolerance)
        return got

    def replays(self, make=None, calls=CALLS):
        """The calls must agree, and the last two must be replays of graphs that were there before them."""
        for _ in range(calls - 2):
            self.call(make)
        captures, replays, eager_calls = counts(self.fast)
        self.call(make)
        last = self.call(make)
        assert counts(self.fast) == (captures, replays + 2, eager_calls), self.report
        return last

    def follows(self, change, make=None):
        """Replay, change the state, and replay again. The change must matter to the plain result."""
        self.replays(make)
        start = inputs.get_state()
        before, _ = self.call(make)
        self.change(change)
        inputs.set_state(start)
        after, _ = self.call(make)
        try:
            assert_same(after, before, tolerance=self.tolerance)
        except AssertionError:
            self.replays(make)
        else:
            raise AssertionError("the change makes no difference, so it tests nothing")

    def falls_back(self, kind, make=None, calls=CALLS, blamed=True):
        """The calls must agree, all run plainly, and warn once. Returns the reason."""
        replays = self.report.replays
        with falls_back(self.fast, kind, blamed):
            for _ in range(calls):
                self.call(make)
        assert self.report.replays == replays, self.report
        return self.report.reasons[0]

    def stays_right(self, make=None, calls=CALLS):
        """For programs that may replay or not: the calls must agree, and running plainly needs a reason."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", gr.FallbackWarning)
            for _ in range(calls - 1):
                self.call(make)
            replays = self.report.replays
            self.call(make)
        assert self.report.replays > replays or self.report.reasons, self.report

    def _twice(self, first, second):
        """Run both from the same state of every generator, and require that they leave the same one."""
        start = self._generators()
        one = first()
        end = self._generators()
        self._set_generators(start)
        other = second()
        for name, state in self._generators().items():
            same = torch.equal(state, end[name]) if isinstance(state, torch.Tensor) else state == end[name]
            assert same, f"the {name} generator is not where the plain call left it"
        return one, other

    def _generators(self):
        states = {"inputs": inputs.get_state(), "cpu": torch.get_rng_state(), "python": random.getstate()}
        name, words, *rest = np.random.get_state()
        states["numpy"] = name, words.tobytes(), *rest
        if self.device == "cuda":
            states["cuda"] = torch.cuda.get_rng_state()
        return states

    def _set_generators(self, states):
        inputs.set_state(states["inputs"])
        torch.set_rng_state(states["cpu"])
        random.setstate(states["python"])
        name, words, *rest = states["numpy"]
        np.random.set_state((name, np.frombuffer(words, np.uint32), *rest))
        if self.device == "cuda":
            torch.cuda.set_rng_state(states["cuda"])
