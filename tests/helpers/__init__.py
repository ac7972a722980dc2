"""What the tests share. Only `pytorch`, `loops`, `sources`, `whole_runs` and `later_torch` import PyTorch.

A test of a graphed function states its outcome: `Twins.replays`, `Twins.falls_back`, or an assertion on the report.
A FallbackWarning that the test did not ask for is an error.
"""

from helpers.comparison import assert_same
from helpers.outcomes import CALLS, assert_replays, counts, expect_fallbacks, falls_back, kinds
from helpers.twins import Twins

__all__ = ["CALLS", "Twins", "assert_replays", "assert_same", "counts", "expect_fallbacks", "falls_back", "kinds"]
