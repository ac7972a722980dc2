"""Running a program twice, eagerly and graphed, and comparing all that either call leaves behind."""

import contextlib
import warnings

import graphreplay as gr
from helpers.comparison import assert_same
from helpers.generators import assert_generators_at, generator_states, restore_generators
from helpers.outcomes import CALLS, counts, falls_back


class Twins:
    """Two copies of one program, of which the second is graphed with `options`.

    `build()` returns a function and the state that it uses, and is run once for each copy. `make()` returns one
    call's arguments, as a tuple or a dict of keywords, and is also run once for each, on the same random numbers.
    Each method takes another `make`. Give a `device` if the program draws from PyTorch's generators.
    """

    def __init__(self, build, make, *, device=None, tolerance=0, **options):
        self.make, self.device, self.tolerance = make, device, tolerance
        (self.plain, self.plain_state), (function, self.state) = self._twice(build, build)
        self.fast = gr.graphed(function, **options)
        self._keeps_results = options.get("outputs") != "borrowed"

    @classmethod
    def of(cls, function, make, **options):
        """For a function without state."""
        return cls(lambda: (function, None), make, **options)

    @property
    def report(self):
        return gr.report(self.fast)

    def change(self, change):
        """Apply `change(state)` to both copies."""
        self._twice(lambda: change(self.plain_state), lambda: change(self.state))

    def call(self, make=None):
        """Call both and compare results, arguments, state and generators. Returns the graphed result and arguments.

        It says nothing of how the call ran, so follow it with an assertion on the report.
        """
        return self._call(make)[0]

    def replays(self, make=None, calls=CALLS):
        """The calls must agree, and the last two must be replays of graphs that were there before them."""
        with warnings.catch_warnings(), self._calling(make) as call:
            warnings.simplefilter("error", gr.FallbackWarning)
            for _ in range(calls - 2):
                call()
            captures, replays, eager_calls = counts(self.fast)
            call()
            last = call()
        assert counts(self.fast) == (captures, replays + 2, eager_calls), self.report
        return last

    def follows(self, change, make=None):
        """Replay, change the state, and replay again. The change must matter to the eager result."""
        self.replays(make)
        start = generator_states(self.device)
        before, _ = self.call(make)
        self.change(change)
        same_inputs = {name: state for name, state in start.items() if name.endswith("inputs")}
        restore_generators(generator_states(self.device) | same_inputs, self.device)
        after, _ = self.call(make)
        try:
            assert_same(after, before, tolerance=self.tolerance)
        except AssertionError:
            self.replays(make)
        else:
            raise AssertionError("the change makes no difference, so it tests nothing")

    def falls_back(self, kind, make=None, calls=CALLS, blamed=True, saying=()):
        """The calls must agree, all run eagerly, and warn once, `saying` these words. Returns the reason."""
        replays, stream = self.report.replays, self._stream()
        with falls_back(self.fast, kind, blamed), self._calling(make) as call:
            for _ in range(calls):
                call()
        assert (self.report.replays, self._stream()) == (replays, stream), self.report
        (reason,) = self.report.reasons
        assert all(words in reason.message for words in saying), reason
        return reason

    def stays_eager(self, make=None, calls=CALLS):
        """After a fallback: the calls must agree, and run eagerly for the same reasons, with no new warning."""
        before = self.report
        with self._calling(make) as call:
            for _ in range(calls):
                call()
        assert before.reasons and (self.report.replays, self.report.reasons) == (before.replays, before.reasons)

    def _stream(self):
        return None if self.device == "cpu" else gr.current_stream()

    @contextlib.contextmanager
    def _calling(self, make):
        """Yields a function that makes one call. No call may change an earlier one's result."""
        results = []

        def call():
            got, want = self._call(make)
            results.append((got[0], want[0]))
            return got

        yield call
        for got, want in results[:-1] if self._keeps_results else ():
            assert_same(got, want, "earlier result", self.tolerance)

    def _call(self, make):
        def run(function):
            arguments = (make or self.make)()
            return function(**arguments) if isinstance(arguments, dict) else function(*arguments), arguments

        want, got = self._twice(lambda: run(self.plain), lambda: run(self.fast))
        assert_same(got[0], want[0], "result", self.tolerance)
        assert_same(got[1], want[1], "arguments", self.tolerance)
        assert_same(self.state, self.plain_state, "state", self.tolerance)
        return got, want

    def _twice(self, first, second):
        """Run both from the same state of every generator, and require that they leave the same one."""
        start = generator_states(self.device)
        one = first()
        end = generator_states(self.device)
        restore_generators(start, self.device)
        other = second()
        assert_generators_at(end, self.device)
        return one, other
