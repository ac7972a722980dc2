"""The speed and cost that graphreplay must reach, and whether a run reached them."""

import statistics
from dataclasses import dataclass

from benchmarks.results import is_valid

MODELS = ("bert", "llama", "resnet50", "inception_v3")
COMPILED = ("policy", *MODELS)
SIX = ("policy", "pointwise", *MODELS)
STEPS = ("train_mlp", "train_bert", "train_resnet18")
# How many times lower graphreplay's latency must be than that of a graph by hand.
OVER_BY_HAND = {
    "policy": 1.05,
    "pointwise": 3.3,
    "bert": 1.5,
    "bert_masked": 1.1,
    "llama": 1.85,
    "decode": 2.0,
    "decode_1b": 1.45,
    "resnet50": 1.45,
    "inception_v3": 1.8,
    "train_mlp": 1.75,
    "train_bert": 1.45,
}
FAST_OVER_BY_HAND = {
    "policy": 1.25,
    "bert": 1.75,
    "bert_masked": 1.35,
    "llama": 3.6,
    "decode": 3.6,
    "decode_1b": 1.8,
    "resnet50": 2.0,
    "inception_v3": 2.6,
    "train_mlp": 1.9,
    "train_bert": 1.55,
}
FAST = tuple(FAST_OVER_BY_HAND)
ALL = (*OVER_BY_HAND, "train_resnet18")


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


def memory_limit(workloads, factor, mib, **peers):
    text = f"reserved memory at most {factor}x {peers.get('baseline', 'by hand')} + {mib} MiB"
    return Limit(text, workloads, "reserved_mib", factor, mib, **peers)


ON_COMPILE = {"peer": "graphreplay+compile", "baseline": "reduce-overhead"}
ON_MODULE = {"peer": "graphreplay-module", "baseline": "graphed-callable"}
TARGETS = {
    "Faster than a graph by hand": [
        *(SpeedUp((workload,), factor) for workload, factor in OVER_BY_HAND.items()),
        SpeedUp(("train_resnet18",), 1.0),
        Limit("back-to-back at most 1.05x by hand", MODELS, "back_to_back_us", factor=1.05),
        Limit("back-to-back at most 1.25x by hand", ("policy",), "back_to_back_us", factor=1.25),
        SpeedUp(STEPS, 1.0, **ON_MODULE),
    ],
    "Faster than torch.compile": [
        SpeedUp(tuple(OVER_BY_HAND), 1.0, baseline="reduce-overhead"),
        SpeedUp(COMPILED, 1.4, mean=True, **ON_COMPILE),
        SpeedUp(COMPILED, 1.0, mean=True, figure="back_to_back_us", **ON_COMPILE),
        SpeedUp(COMPILED, 1.0, figure="back_to_back_us", **ON_COMPILE),
    ],
    'optimize="fast"': [
        *(SpeedUp((workload,), factor, peer="fast") for workload, factor in FAST_OVER_BY_HAND.items()),
        *(
            SpeedUp(FAST, 1.0, peer="fast", baseline=each)
            for each in ("graphreplay", "reduce-overhead", "max-autotune")
        ),
        SpeedUp(tuple(each for each in FAST if each not in STEPS), 1.0, peer="fast", baseline="frozen"),
        SpeedUp(FAST, 1.0, figure="back_to_back_us", peer="fast", baseline="reduce-overhead"),
        Limit("no call slower than 10 s", FAST, "slowest_call_s", allowance=10, peer="fast", baseline=None),
    ],
    "Costs": [
        Limit("no call slower than 5 s with nothing cached", ALL, "slowest_call_s", allowance=5, baseline=None),
        Limit("first replay within 3 s", SIX, "first_replay_s", allowance=3, baseline=None),
        memory_limit(ALL, 1.5, 64),
        memory_limit(STEPS, 1.5, 64, **ON_MODULE),
        Limit("first replay within 2 s", SIX, "first_replay_s", allowance=2, peer="unoptimized", baseline=None),
        memory_limit(SIX, 1.25, 32, peer="unoptimized"),
    ],
}


def judge_all(rows_by_workload):
    """Leaves out the targets of peers that were not asked for."""
    peers = {peer for rows in rows_by_workload.values() for peer, row in rows.items() if "skipped" not in row}
    return {
        title: [verdict for target in targets if target.peer in peers for verdict in target.judge(rows_by_workload)]
        for title, targets in TARGETS.items()
    }
