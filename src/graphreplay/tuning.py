"""Which passes run, and the thresholds by which timing keeps or drops them. Tests and benchmarks change these."""

import math
from dataclasses import dataclass


@dataclass
class Tuning:
    passes: frozenset[str] = frozenset({"masks", "folding", "layouts", "fusion", "rewiring", "rebinding"})
    # Capture each program a second time, by interpreting it, even if no pass changed it.
    always_recapture: bool = False
    # Generated kernels use no instruction that is newer than this compute capability.
    newest_architecture: int = 1000
    # If not, optimize="fast" takes the ways that usually win.
    chooses_by_timing: bool = True
    # For each rewired candidate: how many branches may run at once, and whether the critical path goes first.
    rewiring_candidates: tuple[tuple[int | None, bool], ...] = ((None, False), (None, True), (4, True))
    # Times as shares of those without the pass. Rewiring must win by more than the noise. Rebinding also frees the
    # device of work, so it stays unless it clearly loses.
    fusion_margin: float = 1.0
    rewiring_margin: float = 0.995
    rebinding_margin: float = 1.03
    # Launches do not matter to a graph that runs longer than this.
    longest_trial_seconds: float = 0.1
    most_trial_rounds: int = 25
    # A graph is dropped only if its replays are slower than plain calls by more than this.
    tolerated_loss_seconds: float = 50e-6


TUNING = Tuning()
# With these values, every pass that is proved stays, and so does every graph.
UNTIMED = dict.fromkeys(
    ("fusion_margin", "rewiring_margin", "rebinding_margin", "longest_trial_seconds", "tolerated_loss_seconds"),
    math.inf,
) | {"most_trial_rounds": 1, "chooses_by_timing": False}
