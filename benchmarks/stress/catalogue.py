"""The checks, by name. It imports none of them, so the supervisor starts without PyTorch."""

from typing import NamedTuple


class Check(NamedTuple):
    module: str
    function: str
    arguments: tuple = ()
    timed: bool = False  # it runs alone, after the others


FALLBACKS = ("host_read", "counter", "number", "shape")

CHECKS = {
    "replays": Check("endurance", "replays"),
    "cycles": Check("endurance", "cycles"),
    "failed_captures": Check("failures", "failed_captures"),
    "threads": Check("threads", "shared_function"),
    "collector": Check("collector", "collection_during_capture"),
    "drop": Check("lifetime", "drop_one"),
    "copies": Check("lifetime", "copies"),
    "exit": Check("lifetime", "exit_in_flight"),
    "argument_limits": Check("limits", "arguments"),
    "state_limit": Check("limits", "state"),
    "scaling": Check("scaling", "ten_times", timed=True),
    "never_slower": Check("overhead", "losing_graph", timed=True),
    "growing_cache": Check("decoding", "growing_cache", timed=True),
    **{f"overhead_{kind}": Check("overhead", "fallback", (kind,), timed=True) for kind in FALLBACKS},
}
