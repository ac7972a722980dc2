"""A report in a notebook's cell. Its styles are inline, so they stay inside it, and its colours are the notebook's."""

from graphreplay.reasons import Reason
from graphreplay.reporting.summary import FunctionSummary, GraphSummary
from graphreplay.reporting.text import code_at, counted, escaped, memory

_MOST_UNFOLDED = 8
_CELL = 'style="text-align:left;vertical-align:top;padding:2px 10px"'


def fragment_of(report: FunctionSummary) -> str:
    counts = f"{report.captures:,} captured, <b>{report.replays:,} replayed</b>, {report.eager_calls:,} run plainly"
    if report.partial_calls:
        counts += f" ({report.partial_calls:,} with parts replayed)"
    if report.graphs or report.parts:
        counts += f"; {memory(report.bytes_held)} held"
    parts = "".join(
        f"<div>part <code>{escaped(name)}</code>: {counted(replays, 'replay')}</div>"
        for name, replays in report.parts.items()
    )
    buckets = "".join(f"<div><code>buckets={escaped(each)}</code></div>" for each in report.buckets)
    graphs = ""
    if report.graphs:
        heads = "".join(f"<th {_CELL}>{name}</th>" for name in ("graph", "signature", "nodes", "replays", "notes"))
        graphs = f'<table style="margin:6px 0"><tr>{heads}</tr>{"".join(map(_graph, report.graphs))}</table>'
    reasons = "".join(map(_reason, report.reasons))
    # The classes keep MathJax from reading the text between two dollar signs as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<div><code>{escaped(report.name)}()</code> on {escaped(report.backend)}: {counts}</div>{buckets}"
        f"{_folded(graphs, len(report.graphs), 'graph')}{_folded(parts, len(report.parts), 'part')}"
        f"{_folded(reasons, len(report.reasons), 'reason')}</div>"
    )


def _graph(graph: GraphSummary) -> str:
    replays = f"{graph.replays:,}" + (f" ({graph.backward_replays:,} backward)" if graph.backward_replays else "")
    notes = [f"captured because {graph.cause}", *graph.passes] if graph.cause else graph.passes
    cells = [graph.number, escaped(graph.signature), f"{graph.nodes:,}", replays, "<br>".join(map(escaped, notes))]
    return f"<tr>{''.join(f'<td {_CELL}>{cell}</td>' for cell in cells)}</tr>"


def _reason(reason: Reason) -> str:
    code = code_at(reason.file, reason.line)
    quote = f'<pre style="margin:2px 0 2px 1em;white-space:pre-wrap">{escaped(code)}</pre>' if code else ""
    return (
        '<div style="margin:6px 0;padding-left:10px;border-left:3px solid #d99a1c">'
        f"<div><code>{escaped(reason.file)}:{reason.line}</code>: {escaped(reason.message)}.</div>"
        f"{quote}<div><b>Fix:</b> {escaped(reason.fix)}</div></div>"
    )


def _folded(content: str, count: int, noun: str) -> str:
    if count <= _MOST_UNFOLDED:
        return content
    return f"<details><summary>{counted(count, noun)}</summary>{content}</details>"
