"""The results as Markdown."""

import textwrap

from benchmarks.results import is_valid

COLUMNS = [
    ("latency us", "latency_us", ",.1f"),
    ("back-to-back us", "back_to_back_us", ",.1f"),
    ("first replay s", "first_replay_s", ".2f"),
    ("reserved MiB", "reserved_mib", ".0f"),
    ("held MiB", "held_mib", ".0f"),
]


def line(cells):
    return "| " + " | ".join(cells) + " |"


def header():
    titles = ["workload", "peer", *(title for title, _, _ in COLUMNS), "check"]
    return line(titles) + "\n" + line(["---", "---", *["--:"] * len(COLUMNS), "---"])


def status(row):
    if is_valid(row):
        return f"ok, {row['relative_error']:.0e}" if row["relative_error"] else "ok, exact"
    if "failure" in row:
        return "FAILED: " + textwrap.shorten(row["failure"].replace("|", "/"), 60, placeholder=" ...")
    return f"skipped: {row['skipped']}" if "skipped" in row else "to be retried"


def rows(workload, rows_by_peer):
    def figures(row):
        return [format(row[key], spec) if key in row else "" for _, key, spec in COLUMNS]

    return "\n".join(line([workload, peer, *figures(row), status(row)]) for peer, row in rows_by_peer.items())


def outcome(verdict):
    text = f"{verdict['workload']} {verdict['verdict']}"
    if "value" not in verdict:
        return text
    ratio = "" if verdict["ratio"] is None else f" {verdict['ratio']:.3f}x"
    return f"{text}{ratio} ({verdict['value']:.4g}, limit {verdict['limit']:.4g})"


def targets(verdicts):
    outcomes = {}
    for verdict in verdicts:
        outcomes.setdefault(verdict["target"], []).append(outcome(verdict))
    return "\n".join(f"- {target}: {'; '.join(texts)}" for target, texts in outcomes.items())


def environment(facts):
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items() if version)
    return f"{facts['card']}, driver {facts['driver']}; {versions}"
