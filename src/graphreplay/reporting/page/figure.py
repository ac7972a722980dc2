"""One graph's picture: its drawings, a label for each node, and the lines that made the most nodes."""

import functools
from collections import Counter

from graphreplay.ir.picture import Fusion, Node, Picture
from graphreplay.ir.source import Source
from graphreplay.reporting.page import svg
from graphreplay.reporting.page.layout import GraphLayout, lay_out
from graphreplay.reporting.text import clipped, code_at, counted, escaped, short_kernel_name, without_folders

_ROWS_IN_VIEW = 25
_LINES_LISTED = 30
_LONGEST_LABEL = 100
_WIDEST_COLUMN = 26  # characters


class Figures:
    """The figures of one page. They share a list of kernels, whose full names are too long to repeat."""

    def __init__(self) -> None:
        self._kernels: dict[str, int] = {}
        self._fusions: dict[Fusion, int] = {}
        # Layers, and graphs of other shapes, repeat the same few labels.
        self._label = functools.cache(self._new_label)

    def draw(self, picture: Picture, anchor: str) -> str:
        layout = lay_out(picture)
        links = _far_links(layout, anchor)
        rows = "".join(
            f'<li id="{anchor}-{index + 1}" style="top:{index * svg.ROW_HEIGHT}px"'
            f"{' class=critical' if row.is_critical else ''}>"
            f"{links[index]}{self._label(picture[row.node]._replace(after=()))}</li>"
            for index, row in enumerate(layout.rows)
        )
        heads, kinds = ["op", "your line", "code"], []
        if layout.far_edges:
            heads.insert(0, "far edges")
            kinds.append("with-far-edges")
        if any(node.kernel for node in picture):
            heads.append("kernel")
            kinds.append("with-kernels")
        overview = svg.overview(layout, f"{anchor}-") if len(picture) > _ROWS_IN_VIEW else ""
        return (
            f'<figure class="{" ".join(kinds)}" style="{_widths(picture, layout)}">{_caption(layout)}'
            '<div class="frame"><div class="scroller" tabindex="0"><div class="sheet">'
            f'<div class="heads">{"".join(f"<span>{head}</span>" for head in heads)}</div>{svg.nodes_and_edges(layout)}'
            f'<ol style="height:{len(picture) * svg.ROW_HEIGHT}px">{rows}</ol></div></div>{overview}</div>'
            f"{_busiest_lines(picture, layout)}</figure>"
        )

    def kernel_list(self) -> str:
        if not self._kernels:
            return ""
        items = "".join(f'<li id="k{number}">{escaped(kernel)}</li>' for kernel, number in self._kernels.items())
        return f'<details class="names"><summary>Full names of the kernels</summary><ol>{items}</ol></details>'

    def fusion_list(self) -> str:
        if not self._fusions:
            return ""
        items = "".join(_fusion(fusion, number) for fusion, number in self._fusions.items())
        return f"<h2>Fused kernels</h2>{items}"

    def _new_label(self, node: Node) -> str:
        short_name = short_kernel_name(node.kernel)
        kernel = _cell(short_name)
        if node.kernel != clipped(short_name, _LONGEST_LABEL):
            number = self._kernels.setdefault(node.kernel, len(self._kernels) + 1)
            kernel = f'<a href="#k{number}">{kernel}</a>'
        op = _cell(node.op or short_name)
        if node.fusion is not None:
            op = f'<a href="#f{self._fusions.setdefault(node.fusion, len(self._fusions) + 1)}">{op}</a>'
        return (
            f"<b>{op}</b><span>{_cell(_place(node.source))}</span>"
            f"<code>{_code(node.source)}</code>{f'<span>{kernel}</span>' if kernel else ''}"
        )


def _widths(picture: Picture, layout: GraphLayout) -> str:
    """A line's number is never cut off, and the code gets the room that is left."""
    op = min(_WIDEST_COLUMN, max(len(node.op or node.kernel) for node in picture))
    place = max(len("your line"), *(len(_place(source)) for source in {node.source for node in picture}))
    return f"--lanes:{svg.lanes_width(layout)}px;--op:{op + 2}ch;--place:{place + 2}ch"


def _far_links(layout: GraphLayout, anchor: str) -> list[str]:
    """For each row, a cell that links to the other ends of its edges that are not drawn."""
    links: list[list[str]] = [[] for _ in layout.rows]
    for source, target in layout.far_edges:
        links[source].append(f'<a href="#{anchor}-{target + 1}">&darr;{target + 1}</a>')
        links[target].append(f'<a href="#{anchor}-{source + 1}">&uarr;{source + 1}</a>')
    return [f"<i>{' '.join(each)}</i>" if layout.far_edges else "" for each in links]


def _caption(layout: GraphLayout) -> str:
    critical, widest = sum(row.is_critical for row in layout.rows), max(row.peers for row in layout.rows)
    others = len(layout.rows) - critical
    beside = f'<span class="key side">{others:,} off it</span>Up to {widest:,} nodes side by side' if others else ""
    return (
        f'<figcaption><span class="key critical">{counted(critical, "node")} on the critical path</span>{beside}'
        '<span class="find" hidden><output></output>'
        '<input type="search" placeholder="Find an op or a line" aria-label="Find an op or a line">'
        '<button value="-1" aria-label="Previous match">&uarr;</button>'
        '<button value="1" aria-label="Next match">&darr;</button></span></figcaption>'
    )


def _busiest_lines(picture: Picture, layout: GraphLayout) -> str:
    nodes = Counter(node.source for node in picture if any(node.source))
    if not nodes:
        return ""
    critical = Counter(picture[row.node].source for row in layout.rows if row.is_critical)
    rows = "".join(
        f"<tr><td>{count:,}</td><td>{critical[source]:,}</td>"
        f"<td>{escaped(f'{source.file}:{source.line}') if source.file else ''}</td>"
        f"<td><code>{_code(source)}</code></td></tr>"
        for source, count in nodes.most_common(_LINES_LISTED)
    )
    return (
        '<details class="lines"><summary>Lines that made the most nodes</summary><table>'
        f"<tr><th>nodes</th><th>critical</th><th>your line</th><th>code</th></tr>{rows}</table></details>"
    )


def _fusion(fusion: Fusion, number: int) -> str:
    lines: dict[Source, list[str]] = {}
    for name, source in fusion.ops:
        lines.setdefault(source, []).append(name)
    rows = "".join(
        f"<tr><td>{_cell(', '.join(names))}</td><td>{_cell(_place(source))}</td>"
        f"<td><code>{_code(source)}</code></td></tr>"
        for source, names in lines.items()
    )
    names, code = ", ".join(name for name, _ in fusion.ops), "\n".join(map(escaped, fusion.code.splitlines()))
    return (
        f'<details class="fused"><summary>Kernel {number}: {_cell(names)}</summary>'
        f'<table id="f{number}"><tr><th>ops</th><th>your line</th><th>code</th></tr>{rows}</table>'
        f"<pre>{code}</pre></details>"
    )


def _place(source: Source) -> str:
    return f"{clipped(without_folders(source.file), _WIDEST_COLUMN)}:{source.line}" if source.file else ""


def _code(source: Source) -> str:
    """A library's line, where there is one: all the nodes of its model share one line of the user's."""
    file, _, line = source.inside.rpartition(":")
    if not line.isdecimal():
        return _cell(code_at(source.file, source.line))
    # The name is relative to site-packages, and linecache looks along sys.path.
    return f"<i>{_cell(without_folders(source.inside))}</i> {_cell(code_at(file, int(line)))}"


def _cell(text: str) -> str:
    return escaped(clipped(text, _LONGEST_LABEL))
