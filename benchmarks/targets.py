"""The speed and cost that graphreplay must reach, and whether a run reached them."""

import statistics
from dataclasses import dataclass

from benchmarks.results import is_valid

MODELS = ("bert", "llama", "resnet50", "inception_v3")
COMPILED = ("policy", *MODELS)
ALL = ("policy", "pointwise", *MODELS)


@dataclass(frozen=True)
class Limit:
    """Met when the peer's figure is at most `factor` times the baseline's, plus `allowance`."""

    text: str
    workloads: tuple[str, ...]
    figure: str
    factor: float = 0.0
    allowance: float = 0.0
    peer: str = "graphreplay"
    baseline: str | None = "by-hand"

    def judge(self, rows_by_workload):
        return [self._judge(name, rows_by_workload[name]) for name in self.workloads if name in rows_by_workload]

    def _judge(self, workload, rows):
        verdict = {"target": self.text, "peer": self.peer, "workload": workload}
        if not all(is_valid(rows.get(name, {})) for name in (self.peer, self.baseline) if name):
            return verdict | {"verdict": "not measured"}
        value = rows[self.peer][self.figure]
        baseline = rows[self.baseline][self.figure] if self.baseline else 0.0
        limit = self.factor * baseline + self.allowance
        return verdict | {
            "verdict": "met" if value <= limit else "missed",
            "value": value,
            "limit": limit,
            "ratio": value / baseline if baseline else None,
        }


@dataclass(frozen=True)
class SpeedUp:
    """Met when the baseline takes at least `factor` times as long: on each workload, or in the geometric mean."""

    workloads: tuple[str, ...]
    factor: float
    mean: bool = False
    figure: str = "latency_us"
    peer: str = "graphreplay"
    baseline: str = "by-hand"

    def judge(self, rows_by_workload):
        ratios = {name: self._ratio(rows_by_workload.get(name, {})) for name in self.workloads}
        if not self.mean:
            return [self._verdict(name, ratio) for name, ratio in ratios.items() if name in rows_by_workload]
        # A mean over fewer workloads would be another target.
        mean = None if None in ratios.values() else statistics.geometric_mean(ratios.values())
        return [self._verdict(f"geometric mean of {len(ratios)}", mean)]

    def _ratio(self, rows):
        peer, baseline = rows.get(self.peer, {}), rows.get(self.baseline, {})
        return baseline[self.figure] / peer[self.figure] if is_valid(peer) and is_valid(baseline) else None

    def _verdict(self, workload, ratio):
        figure = self.figure.removesuffix("_us").replace("_", "-")
        text = f"{'mean ' * self.mean}{figure} at least {self.factor:.2f}x as fast as {self.baseline}"
        verdict = {"target": text, "peer": self.peer, "workload": workload}
        if ratio is None:
            return verdict | {"verdict": "not measured"}
        return verdict | {"verdict": "met" if ratio >= self.factor else "missed", "speed_up": ratio}


def cost_limits(peer, seconds, factor, mib):
    return [
        Limit(f"first replay within {seconds} s", ALL, "first_replay_s", 0.0, seconds, peer, baseline=None),
        Limit(f"reserved memory at most {factor}x by hand + {mib} MiB", ALL, "reserved_mib", factor, mib, peer),
    ]


ON_COMPILE = {"peer": "graphreplay+compile", "baseline": "reduce-overhead"}
TARGETS = {
    "As fast as a graph by hand": [
        Limit("latency at most 1.05x by hand", MODELS, "latency_us", factor=1.05),
        Limit("latency at most 1.25x by hand", ("policy",), "latency_us", factor=1.25),
        Limit("back-to-back at most 1.05x by hand", MODELS, "back_to_back_us", factor=1.05),
        Limit("back-to-back at most 1.25x by hand", ("policy",), "back_to_back_us", factor=1.25),
        *cost_limits("unoptimized", seconds=2, factor=1.25, mib=32),
        *cost_limits("graphreplay", seconds=2, factor=1.25, mib=32),
    ],
    "Faster than a graph by hand": [
        SpeedUp(ALL, 1.30, mean=True),
        SpeedUp(ALL, 0.98),
        SpeedUp(("llama", "inception_v3"), 1.25),
        SpeedUp(("policy",), 1.3),
        SpeedUp(("pointwise",), 1.9),
        SpeedUp(COMPILED, 1.4, mean=True, **ON_COMPILE),
        SpeedUp(COMPILED, 1.0, mean=True, figure="back_to_back_us", **ON_COMPILE),
        SpeedUp(COMPILED, 1.0, figure="back_to_back_us", **ON_COMPILE),
        *cost_limits("graphreplay", seconds=3, factor=1.5, mib=64),
    ],
}


def judge_all(rows_by_workload):
    return {
        title: [verdict for target in targets for verdict in target.judge(rows_by_workload)]
        for title, targets in TARGETS.items()
    }
