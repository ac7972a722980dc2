"""The speed and cost that graphreplay must reach, and whether a run reached them."""

from dataclasses import dataclass

from benchmarks.results import is_valid

MODELS = ("bert", "llama", "resnet50", "inception_v3")


@dataclass(frozen=True)
class Target:
    """Met when the peer's figure is at most `factor` times the baseline's, plus `allowance`."""

    text: str
    workloads: tuple[str, ...]
    figure: str
    factor: float = 0.0
    allowance: float = 0.0
    peer: str = "graphreplay"
    baseline: str | None = "by-hand"

    def judge(self, workload, rows):
        verdict = {"target": self.text, "workload": workload}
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


TARGETS = [
    Target("latency at most 1.05x by hand", MODELS, "latency_us", factor=1.05),
    Target("latency at most 1.25x by hand", ("policy",), "latency_us", factor=1.25),
    Target("back-to-back at most 1.05x by hand", MODELS, "back_to_back_us", factor=1.05),
    Target("back-to-back at most 1.25x by hand", ("policy",), "back_to_back_us", factor=1.25),
    Target("first replay within 2 s", ("policy", *MODELS), "first_replay_s", allowance=2.0, baseline=None),
    Target(
        "reserved memory at most 1.25x by hand + 32 MiB",
        ("policy", "pointwise", *MODELS),
        "reserved_mib",
        factor=1.25,
        allowance=32.0,
    ),
]


def judge_all(rows_by_workload):
    return [
        target.judge(workload, rows_by_workload[workload])
        for target in TARGETS
        for workload in target.workloads
        if workload in rows_by_workload
    ]
