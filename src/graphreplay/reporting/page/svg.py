"""A layout's drawings. Each has a few long paths, which a browser draws far sooner than an element for each node."""

import math

from graphreplay.reporting.page.layout import GraphLayout, Rail

ROW_HEIGHT = 24
_HALF_ROW = ROW_HEIGHT // 2
_MARGIN = 12
_LANE_WIDTH = 16
_OVERVIEW_LINKS = 40


def lanes_width(layout: GraphLayout) -> int:
    return 2 * _MARGIN + _LANE_WIDTH * max([row.lane for row in layout.rows] + [rail.lane for rail in layout.rails])


def nodes_and_edges(layout: GraphLayout) -> str:
    xs = [_MARGIN + row.lane * _LANE_WIDTH for row in layout.rows]
    edges, dots = [], []
    for kind, is_critical in (("side", False), ("critical", True)):
        rails = [rail for rail in layout.rails if (rail.lane == 0) == is_critical]
        lines = "".join(_rail_path(rail, xs) for rail in rails)
        edges.append(f'<path class="edges {kind}" d="{lines}"/>')
        rows = [index for index, row in enumerate(layout.rows) if row.is_critical == is_critical]
        points = "".join(f"M{xs[index]} {_middle(index)}h0" for index in rows)
        dots.append(f'<path class="dots {kind}" d="{points}"/>')
    size = f'width="{lanes_width(layout)}" height="{len(layout.rows) * ROW_HEIGHT}"'
    return f'<svg class="lanes" {size} aria-hidden="true">{"".join(edges + dots)}</svg>'


def overview(layout: GraphLayout, row_anchor: str) -> str:
    """All rows in one strip, each as long as the graph is wide there. Its links serve when scripts are off."""
    count, widest = len(layout.rows), max(4, *(row.peers for row in layout.rows))
    bars = {"side": "", "critical": ""}
    for index, row in enumerate(layout.rows):
        length = round(100 * math.sqrt(row.peers / widest))
        start, end = (0, min(length, 10)) if row.is_critical else (14, max(length, 24))
        bars["critical" if row.is_critical else "side"] += f"M{start} {index}.5H{end}"
    paths = "".join(f'<path class="{kind}" d="{path}"/>' for kind, path in bars.items())
    step = math.ceil(count / _OVERVIEW_LINKS)
    links = "".join(
        f'<a href="#{row_anchor}{index + 1}" tabindex="-1"><rect y="{index}" width="100" height="{step}"/></a>'
        for index in range(0, count, step)
    )
    return (
        f'<svg class="overview" viewBox="0 0 100 {count}" preserveAspectRatio="none" aria-hidden="true">'
        f'{paths}<path class="hits"/><rect class="window" width="100"/>{links}</svg>'
    )


def _rail_path(rail: Rail, xs: list[int]) -> str:
    """It leaves a node in the lower half of its row, and enters one in the upper half."""
    x, top, bottom = _MARGIN + rail.lane * _LANE_WIDTH, _middle(rail.span.start), _middle(rail.span.stop)
    if rail.lane == 0:
        return f"M{x} {top}V{bottom}"
    path = f"M{x} {top + _HALF_ROW}V{bottom - _HALF_ROW}"
    for rows, reach in ((rail.sources, _HALF_ROW), (rail.targets, -_HALF_ROW)):
        for row in sorted(rows):
            across = x - xs[row]
            path += f"M{xs[row]} {_middle(row)}" + (f"q{across} 0 {across} {reach}" if across else f"v{reach}")
    return path


def _middle(row: int) -> int:
    return row * ROW_HEIGHT + _HALF_ROW
