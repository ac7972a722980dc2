"""Draw graphreplay's and reduce-overhead's speed-ups over a graph by hand as an SVG, from the saved JSON."""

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
    "bert_masked": "BERT-base, masked",
    "llama": "Llama, 30 layers",
    "decode": "Llama decode step",
    "decode_1b": "Llama 1B decode step",
    "resnet50": "ResNet-50",
    "inception_v3": "Inception v3",
    "train_mlp": "Training, three MLPs",
    "train_bert": "Training, small BERT",
    "train_resnet18": "Training, ResNet-18",
}
# For each peer: its name in the legend, and the styles of its bar and of its figure.
SERIES = {
    "graphreplay": ("graphreplay", "bar", "value"),
    "reduce-overhead": ("torch.compile, reduce-overhead", "other", "note"),
}
WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 760, 180, 150, 112, 42, 15
# The chart has its own background: an image cannot tell the colour of the page that it is on.
STYLE = """
text { font: 14px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 17px; font-weight: 600 } .value { font-weight: 600 } .note { font-size: 12px; fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 } .bar { fill: #54aeff } .baseline { stroke: #1f2328; stroke-dasharray: 4 3 }
.other { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 }
  .card { fill: #0d1117; stroke: #3d444d } .bar { fill: #1f6feb } .baseline { stroke: #f0f6fc }
  .other { fill: #656c76 }
}
"""


def latencies(document):
    """For each workload, those of the peers whose figures are valid."""
    return {
        workload: {peer: row["latency_us"] for peer, row in rows.items() if is_valid(row)}
        for workload, rows in document["workloads"].items()
    }


def speed_ups(times, peer):
    return {name: each["by-hand"] / each[peer] for name, each in times.items() if {"by-hand", peer} <= each.keys()}


def text(x, y, content, kind="label", anchor="start"):
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{kind}" text-anchor="{anchor}">{escape(content)}</text>'


def box(x, middle, width, kind):
    return f'<rect class="{kind}" x="{x}" y="{middle - BAR / 2}" width="{width:.1f}" height="{BAR}" rx="2"/>'


def draw(times, card):
    ratios = {peer: speed_ups(times, peer) for peer in SERIES}
    largest = max(1, *(ratio for each in ratios.values() for ratio in each.values()))
    scale = (WIDTH - LEFT - RIGHT) / (math.ceil(4 * largest) / 4)
    baseline, bottom = LEFT + scale, TOP + ROW * len(times)
    title, height = "Speed-up over a CUDA graph written by hand", bottom + 16
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">',
        f"<title>{title}</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
        text(20, 32, title, "title"),
        text(20, 52, f"One call plus a synchronize on {card}.", "note"),
        text(baseline, TOP - 10, "by hand", "note", "middle"),
        text(WIDTH - 20, TOP - 10, "latency", "note", "end"),
    ]
    for index, workload in enumerate(times):
        parts.append(text(LEFT - 12, TOP + ROW * (index + 0.5) + 5, LABELS.get(workload, workload), anchor="end"))
    for place, (peer, (legend, bar, figure)) in enumerate(SERIES.items()):
        found, left = ratios[peer], 20 + 300 * place
        if found:
            legend += f": geometric mean of {len(found)}, {statistics.geometric_mean(found.values()):.2f}x"
        parts += [box(left, 72, BAR, bar), text(left + BAR + 6, 76, legend, "note")]
        for index, workload in enumerate(times):
            middle = TOP + ROW * (index + 0.5) + (BAR + 1) * (place - 0.5)
            if workload not in found:
                parts.append(text(baseline + 8, middle + 4, "not measured", "note"))
                continue
            length = scale * found[workload]
            parts += [
                box(LEFT, middle, length, bar),
                text(max(LEFT + length, baseline) + 8, middle + 5, f"{found[workload]:.2f}x", figure),
                text(WIDTH - 20, middle + 5, f"{times[workload][peer]:,.0f} µs", "note", "end"),
            ]
    parts.append(f'<line class="baseline" x1="{baseline:.1f}" x2="{baseline:.1f}" y1="{TOP - 4}" y2="{bottom}"/>')
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    document = json.loads(options.results.read_text())
    times = latencies(document)
    if not speed_ups(times, "graphreplay"):
        parser.error(f"{options.results} has no workload with valid figures for both by-hand and graphreplay")
    options.svg.parent.mkdir(parents=True, exist_ok=True)
    options.svg.write_text(draw(times, document["environment"]["card"]), encoding="utf-8")


if __name__ == "__main__":
    main()
