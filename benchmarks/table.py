"""The results as Markdown."""

import textwrap

from benchmarks.results import is_valid

COLUMNS = [
    ("latency us", "latency_us", ",.1f"),
    ("back-to-back us", "back_to_back_us", ",.1f"),
    ("host us", "host_us", ",.1f"),
    ("first replay s", "first_replay_s", ".2f"),
    ("slowest call s", "slowest_call_s", ".2f"),
    ("reserved MiB", "reserved_mib", ".0f"),
    ("held MiB", "held_mib", ".0f"),
]
TOP_KERNELS, NAME_LENGTH = 12, 70


def line(cells):
    return "| " + " | ".join(cells) + " |"


def header():
    titles = ["workload", "peer", *(title for title, _, _ in COLUMNS), "check"]
    return line(titles) + "\n" + line(["---", "---", *["--:"] * len(COLUMNS), "---"])


def failure(row):
    return "FAILED: " + " ".join(row["failure"].replace("|", "/").split())


def status(row):
    if is_valid(row):
        return f"ok, {row['relative_error']:.0e}" if row["relative_error"] else "ok, exact"
    if "failure" in row:
        return textwrap.shorten(failure(row), 68, placeholder=" ...")
    return f"skipped: {row['skipped']}" if "skipped" in row else "to be retried"


def rows(workload, rows_by_peer):
    def figures(row):
        return [format(row[key], spec) if key in row else "" for _, key, spec in COLUMNS]

    return "\n".join(line([workload, peer, *figures(row), status(row)]) for peer, row in rows_by_peer.items())


def passes(rows_by_workload):
    return "\n".join(
        f"- {workload}, {peer}, {row['nodes']} nodes: {'; '.join(row['passes']) or 'as captured'}"
        for workload, rows_by_peer in rows_by_workload.items()
        for peer, row in rows_by_peer.items()
        if "passes" in row
    )


def kernels(rows_by_workload):
    lines = []
    for workload, rows_by_peer in rows_by_workload.items():
        found = rows_by_peer.get("graphreplay", {}).get("kernels")
        if not found:
            lines.append(f"{workload}: no kernels were profiled")
            continue
        count, total = (sum(kernel[key] for kernel in found) for key in ("count", "us"))
        lines.append(f"{workload}: {count:g} kernels and copies take {total:,.1f} us in all, and may overlap")
        lines += [
            f"  {kernel['name'][:NAME_LENGTH]:{NAME_LENGTH}} {kernel['count']:5g} {kernel['us']:9,.1f} us"
            for kernel in found[:TOP_KERNELS]
        ]
    return "\n".join(lines)


def floors(floors_by_workload, rows_by_workload):
    titles = ["workload", "nodes", "on the critical path", "all kernels us", "floor us", "graphreplay over the floor"]
    lines = [line(titles), line(["---", *["--:"] * (len(titles) - 1)])]
    for workload, floor in floors_by_workload.items():
        if "unmeasured" in floor:
            lines.append(line([workload, "", "", "", "", f"could not be measured: {floor['unmeasured']}"]))
            continue
        row, least = rows_by_workload[workload].get("graphreplay", {}), floor["critical_path_us"]
        distance = (
            f"{row['latency_us'] / least:.2f}x, {row['latency_us'] - least:+,.1f} us" if is_valid(row) and least else ""
        )
        counts = [str(floor["nodes"]), str(floor["critical_nodes"])]
        lines.append(line([workload, *counts, f"{floor['kernels_us']:,.1f}", f"{least:,.1f}", distance]))
    return "\n".join(lines)


def outcome(verdict):
    text = f"{verdict['workload']} {verdict['verdict']}"
    if "speed_up" in verdict:
        return f"{text} {verdict['speed_up']:.3f}x"
    if "value" not in verdict:
        return text
    ratio = "" if verdict["ratio"] is None else f" {verdict['ratio']:.3f}x"
    return f"{text}{ratio} ({verdict['value']:.4g}, limit {verdict['limit']:.4g})"


def targets(verdicts):
    outcomes = {}
    for verdict in verdicts:
        outcomes.setdefault(f"{verdict['peer']}, {verdict['target']}", []).append(outcome(verdict))
    return "\n".join(f"- {target}: {'; '.join(texts)}" for target, texts in outcomes.items())


def environment(facts):
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items() if version)
    return f"{facts['card']}, driver {facts['driver']}; {versions}"
