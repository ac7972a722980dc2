"""Measure graphreplay and its peers, and judge the targets. Exits with 1 if a row failed, not for a missed target.

latency        median of one call plus a synchronize, with a different input tensor on each call
back-to-back   time per call of many calls and one synchronize
host           median time until a call returns, with the device idle before it
first replay   the calls up to the first replay, library start-up aside. For a compiled peer it includes the
               compilation, which shares the machine with the other compilations and uses PyTorch's disk cache
slowest call   the slowest single one of those calls, with CUDA's disk cache off
reserved       memory that those calls add to PyTorch's allocator, from a clean start
held           what is left of that after torch.cuda.empty_cache()
check          largest difference from eager, as a share of eager's largest value. For decoding it covers
               the cache, and how far the chosen token's logit lies below the best
floor          kernel time of the critical path, profiled on the chain peer's graph

`frozen` is reduce-overhead with constant weights and coordinate-descent tuning. `fast` is optimize="fast",
`unoptimized` is optimize=False, each `only-` peer has one pass, `no-fusion` has all but one, `chain` has those that
decide which kernels run, and graphreplay+compile is graphed(torch.compile(m)). The training steps are those of
`python -m benchmarks.training`; here their compilations share the wait with the others.
"""

import sys

from benchmarks import command, targets

PEERS = ["by-hand", "reduce-overhead", "graphreplay", "fast"]

if __name__ == "__main__":
    sys.exit(command.main("python -m benchmarks", __doc__, list(targets.OVER_BY_HAND), PEERS))
