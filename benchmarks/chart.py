"""Draw graphreplay's latency speed-up over a graph by hand as an SVG, from `python -m benchmarks --json`."""

import argparse
import json
import math
import statistics
from html import escape
from pathlib import Path

from benchmarks.results import is_valid

LABELS = {
    "policy": "Policy MLP",
    "pointwise": "Pointwise, 256 MiB",
    "bert": "BERT-base",
    "llama": "Llama, 30 layers",
    "resnet50": "ResNet-50",
    "inception_v3": "Inception v3",
}
WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 760, 156, 200, 88, 34, 20
# The chart has its own background: an image cannot tell the colour of the page that it is on.
STYLE = """
text { font: 14px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 17px; font-weight: 600 } .value { font-weight: 600 } .note { font-size: 12px; fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 } .bar { fill: #54aeff } .baseline { stroke: #1f2328; stroke-dasharray: 4 3 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 }
  .card { fill: #0d1117; stroke: #3d444d } .bar { fill: #1f6feb } .baseline { stroke: #f0f6fc }
}
"""


def latencies(document):
    """By hand and with graphreplay, or None where either has no valid figure."""
    found = {}
    for workload, rows in document["workloads"].items():
        pair = [rows.get(peer, {}) for peer in ("by-hand", "graphreplay")]
        found[workload] = [row["latency_us"] for row in pair] if all(map(is_valid, pair)) else None
    return found


def text(x, y, content, kind="label", anchor="start"):
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{kind}" text-anchor="{anchor}">{escape(content)}</text>'


def draw(pairs, card):
    ratios = {workload: pair[0] / pair[1] for workload, pair in pairs.items() if pair}
    scale = (WIDTH - LEFT - RIGHT) / (math.ceil(4 * max(1, *ratios.values())) / 4)
    baseline, bottom = LEFT + scale, TOP + ROW * len(pairs)
    title, height = "Speed-up over a CUDA graph written by hand", bottom + 16
    mean = statistics.geometric_mean(ratios.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">',
        f"<title>{title}</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
        text(20, 32, title, "title"),
        text(20, 52, f"One call plus a synchronize on {card}. Geometric mean of {len(ratios)}: {mean:.2f}x.", "note"),
        text(baseline, TOP - 10, "by hand", "note", "middle"),
        text(WIDTH - 20, TOP - 10, "by hand → graphreplay", "note", "end"),
    ]
    for index, (workload, pair) in enumerate(pairs.items()):
        middle = TOP + ROW * (index + 0.5)
        parts.append(text(LEFT - 12, middle + 5, LABELS.get(workload, workload), anchor="end"))
        if pair is None:
            parts.append(text(LEFT, middle + 5, "not measured", "note"))
            continue
        length = scale * ratios[workload]
        parts += [
            f'<rect class="bar" x="{LEFT}" y="{middle - BAR / 2}" width="{length:.1f}" height="{BAR}" rx="2"/>',
            text(max(LEFT + length, baseline) + 8, middle + 5, f"{ratios[workload]:.2f}x", "value"),
            text(WIDTH - 20, middle + 5, f"{pair[0]:,.0f} → {pair[1]:,.0f} µs", "note", "end"),
        ]
    parts.append(f'<line class="baseline" x1="{baseline:.1f}" x2="{baseline:.1f}" y1="{TOP - 4}" y2="{bottom}"/>')
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    document = json.loads(options.results.read_text())
    pairs = latencies(document)
    if not any(pairs.values()):
        parser.error(f"{options.results} has no workload with valid figures for both by-hand and graphreplay")
    options.svg.parent.mkdir(parents=True, exist_ok=True)
    options.svg.write_text(draw(pairs, document["environment"]["card"]), encoding="utf-8")


if __name__ == "__main__":
    main()
