"""Measure training steps beside their peers, and judge the targets. Exits with 1 if a row failed.

The options and columns are those of `python -m benchmarks`. Most peers graph the whole step. reduce-overhead,
graphed-callable (torch.cuda.make_graphed_callables) and graphreplay-module graph only the module, and step the
optimizer plainly. The check compares eight consecutive losses with those of an eager twin that starts from the same
weights and moments.
"""

import sys

from benchmarks import command
from benchmarks.training.workloads import WORKLOADS

PEERS = [
    "eager",
    "by-hand",
    "tensordict",
    "reduce-overhead",
    "graphreplay",
    "unoptimized",
    "graphed-callable",
    "graphreplay-module",
]

if __name__ == "__main__":
    sys.exit(command.main("python -m benchmarks.training", __doc__, list(WORKLOADS), PEERS))
