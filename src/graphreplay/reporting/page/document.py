"""The whole page, which needs no other file."""

import base64
import hashlib

from graphreplay.ir.picture import Picture
from graphreplay.reasons import Reason
from graphreplay.reporting.page.figure import Figures
from graphreplay.reporting.page.javascript import SCRIPT
from graphreplay.reporting.page.style import STYLE
from graphreplay.reporting.summary import FunctionSummary, GraphSummary
from graphreplay.reporting.text import code_at, counted, escaped, memory

_SCRIPT_HASH = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{_SCRIPT_HASH}'"
_HOW_TO_READ = (
    "Each row is a node, which waits for those above that are joined to it. No kernel times are known, so the "
    "critical path is the longest chain of nodes."
)


def page_of(report: FunctionSummary) -> str:
    name = escaped(report.name)
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{name}() - graphreplay</title><style>{STYLE}</style></head>\n"
        f"<body><h1><code>{name}()</code> <small>on {escaped(report.backend)}</small></h1>\n"
        f"{_counts(report)}\n{_reasons(report)}{_parts(report)}{_buckets(report)}\n"
        f"{_graphs(report.graphs)}\n<script>{SCRIPT}</script></body></html>\n"
    )


def _counts(report: FunctionSummary) -> str:
    figures = [
        ("replayed", "calls replayed", f"{report.replays:,}"),
        ("plain", "calls run plainly", f"{report.eager_calls:,}"),
        ("captured", "graphs captured", f"{report.captures:,}"),
        ("held", "memory held", memory(report.bytes_held)),
    ]
    tiles = "".join(f'<div class="{kind}"><dt>{name}</dt><dd>{value}</dd></div>' for kind, name, value in figures)
    calls = report.replays + report.eager_calls
    bar = f'<div class="share"><div style="width:{report.replays / calls:.1%}"></div></div>' if calls else ""
    return f'<dl class="counts">{tiles}</dl>{bar}'


def _reasons(report: FunctionSummary) -> str:
    if not report.eager_calls and not report.reasons:
        return ""
    reasons = "\n".join(map(_reason, report.reasons))
    nothing = '<p class="hint">No reason is on record. Calls that warm up need none.</p>'
    return f"<h2>Why calls ran plainly</h2>{reasons or nothing}"


def _reason(reason: Reason) -> str:
    code = code_at(reason.file, reason.line)
    return (
        f'<article class="reason"><p>{escaped(reason.message)}. <code class="kind">{escaped(reason.kind)}</code></p>'
        f"<pre><i>{escaped(reason.file)}:{reason.line}</i>  {escaped(code)}</pre>"
        f"<p><b>Fix:</b> {escaped(reason.fix)}</p></article>"
    )


def _buckets(report: FunctionSummary) -> str:
    lines = "".join(f"<p><code>buckets={escaped(each)}</code></p>" for each in report.buckets)
    return lines and f'<h2>Buckets</h2><p class="hint">This can take the place of "auto".</p>{lines}'


def _parts(report: FunctionSummary) -> str:
    if not report.partial_calls:
        return ""
    items = "".join(
        f"<li><code>{escaped(name)}</code>: {counted(replays, 'replay')}</li>" for name, replays in report.parts.items()
    )
    hint = f"Modules inside the function replayed in {report.partial_calls:,} of the plain calls."
    return f'<h2>Parts</h2><p class="hint">{hint}</p><ul>{items}</ul>'


def _graphs(graphs: list[GraphSummary]) -> str:
    if not graphs:
        return '<h2>Graphs</h2><p class="hint">It holds no graph.</p>'
    figures = Figures()
    busiest = max(graphs, key=lambda graph: graph.replays)
    sections = "\n".join(_graph(graph, figures, is_open=graph is busiest) for graph in graphs)
    return (
        f'<h2>Graphs</h2><p class="hint">{_HOW_TO_READ}</p>\n{sections}\n{figures.fusion_list()}{figures.kernel_list()}'
    )


def _graph(graph: GraphSummary, figures: Figures, is_open: bool) -> str:
    def drawn(picture: Picture, prefix: str) -> str:
        figure = figures.draw(picture, f"{prefix}{graph.number}")
        # With scripts on, a browser skims <noscript> as text, and the script builds it when its graph is opened.
        return figure if is_open else f"<noscript>{figure}</noscript>"

    counts = f"{counted(graph.nodes, 'node')}, {counted(graph.replays, 'replay')}"
    if graph.backward_replays:
        counts += f", {graph.backward_replays:,} of its backward pass"
    cause = f'<span class="cause">Captured because {escaped(graph.cause)}</span>' if graph.cause else ""
    body = "".join(f'<p class="hint">{escaped(note)}</p>' for note in graph.passes)
    body += drawn(graph._picture, "g") if graph._picture else '<p class="hint">There are no nodes to draw.</p>'
    if graph._backward_picture:
        body += f"<h3>Backward pass</h3>{drawn(graph._backward_picture, 'b')}"
    return (
        f'<details class="graph"{" open" if is_open else ""}><summary><span class="tally">{counts}</span>'
        f"<b>Graph {graph.number}</b> <code>{escaped(graph.signature)}</code>{cause}</summary>{body}</details>"
    )
