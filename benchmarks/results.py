"""The figures of one run, saved whenever they change so that an interrupted run loses nothing."""

import json
import platform
from importlib import metadata

PACKAGES = ("graphreplay", "torch", "cuda-bindings", "triton", "tensordict", "transformers", "torchvision", "timm")


def installed_version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def installed_versions():
    return {"python": platform.python_version()} | {name: installed_version(name) for name in PACKAGES}


def save_json(path, document):
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document, indent=1) + "\n")


def is_valid(row):
    """A row counts only once its results have passed the check."""
    return "relative_error" in row and "failure" not in row


class Results:
    """`workloads[workload][peer]` is a row: a dict of figures, with `failure` or `skipped` where that applies."""

    def __init__(self, workloads, peers, device, path):
        self.environment = {"device": device, "card": None, "driver": None, "versions": installed_versions()}
        self.workloads = {workload: {peer: {} for peer in peers} for workload in workloads}
        self.floors = {}
        self.targets = {}
        self.path = path
        self.save()

    def record(self, workload, peer, **figures):
        self.workloads[workload][peer].update(figures)
        self.save()

    def record_floor(self, workload, floor):
        self.floors[workload] = floor
        self.save()

    def is_pending(self, workload, peer):
        return self.workloads[workload][peer].keys().isdisjoint({"relative_error", "failure", "skipped"})

    def failures(self):
        return [
            f"{workload}, {peer}: {row['failure']}"
            for workload, rows in self.workloads.items()
            for peer, row in rows.items()
            if "failure" in row
        ]

    def save(self):
        parts = ("environment", "workloads", "floors", "targets")
        save_json(self.path, {part: getattr(self, part) for part in parts})
