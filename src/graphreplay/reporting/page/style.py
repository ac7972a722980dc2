"""The page's style sheet."""

from graphreplay.reporting.page.svg import ROW_HEIGHT

STYLE = (
    f":root {{ --row: {ROW_HEIGHT}px }}"
    """
:root {
  color-scheme: light dark;
  --paper: #fff; --panel: #f5f6f8; --rule: #d8dce2; --ink: #1c2128; --faint: #5c6570;
  --critical: #c2410c; --side: #2f6fbd; --good: #1f8a4c; --plain: #b7790a; --hit: #ffe98a; --mark: #8250df;
  --mono: ui-monospace, SFMono-Regular, Menlo, Consolas, "Liberation Mono", monospace;
}
@media (prefers-color-scheme: dark) {
  :root {
    --paper: #14171c; --panel: #1d2128; --rule: #363c46; --ink: #e4e8ee; --faint: #9ba5b1;
    --critical: #ff9662; --side: #74b0f7; --good: #4cc47f; --plain: #e0ac3f; --hit: #4a4010; --mark: #d2a8ff;
  }
}
* { box-sizing: border-box }
[hidden] { display: none !important }
body {
  max-width: 1600px; margin: 0 auto; padding: 20px 24px; background: var(--paper); color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere;
}
code, pre { font: 12.5px/1.5 var(--mono) }
i { color: var(--faint); font-style: normal }
a { color: inherit; text-decoration-color: var(--rule) }
p { margin: 6px 0 }
h1 { margin: 0 0 12px }
h1 code { font-size: 24px; font-weight: 700 }
h1 small { color: var(--faint); font-size: 15px; font-weight: 400 }
h2 { margin: 22px 0 6px; font-size: 17px }
h3 { margin: 14px 0 0; font-size: 14px }
summary { cursor: pointer }
.hint, .cause, .tally, dt { color: var(--faint) }

.counts { display: flex; flex-wrap: wrap; gap: 8px 44px; margin: 0 0 10px }
.counts dd { margin: 0; font-size: 22px; font-weight: 600 }
.replayed dd { color: var(--good) }
.plain dd { color: var(--plain) }
.share { height: 6px; border-radius: 3px; overflow: hidden; background: var(--plain) }
.share div { height: 100%; background: var(--good) }

.reason { margin: 8px 0; padding: 4px 14px; border-left: 3px solid var(--plain); background: var(--panel) }
.reason pre { margin: 0; padding: 5px 10px; background: var(--paper); white-space: pre-wrap }
.kind { padding: 1px 6px; border: 1px solid var(--rule); border-radius: 4px; color: var(--faint) }

.graph { margin: 8px 0; padding: 8px 14px; border: 1px solid var(--rule); border-radius: 6px }
.tally { float: right; margin-left: 16px }
.cause { display: block; margin-left: 15px }
figure { margin: 0 }
figcaption { display: flex; flex-wrap: wrap; align-items: center; gap: 4px 20px; margin: 8px 0 }
.key::before { content: ""; display: inline-block; width: 10px; height: 10px; margin-right: 6px }
.key.critical::before { background: var(--critical) }
.key.side::before { background: var(--side); border-radius: 50% }
.find { display: flex; align-items: center; gap: 4px; margin-left: auto }
.find output { margin-right: 6px; color: var(--faint) }
.find input, .find button {
  padding: 3px 9px; border: 1px solid var(--rule); border-radius: 4px; background: var(--panel); color: inherit;
  font: inherit;
}

.frame { display: flex; position: relative; border: 1px solid var(--rule) }
.frame:has(.overview) { padding-right: 68px }
.scroller { flex: 1; min-width: 0; max-height: calc(26 * var(--row)); overflow: auto; scroll-padding-top: var(--row) }
.sheet {
  position: relative; min-width: calc(var(--lanes) + var(--op) + var(--place) + 420px);
  font: 12.5px/var(--row) var(--mono);
}
.sheet ol { position: relative; margin: 0; padding: 0 }
.heads, .sheet li {
  display: grid; gap: 14px; width: 100%; height: var(--row); padding: 0 8px 0 calc(var(--lanes) + 52px);
  grid-template-columns: var(--far-edges,) var(--op) var(--place) minmax(0, 2fr) var(--kernels,);
}
.with-far-edges { --far-edges: 11ch }
.with-kernels { --kernels: minmax(0, 1fr) }
.heads { position: sticky; top: 0; z-index: 2; background: var(--panel); color: var(--faint) }
/* Rows that flowed would drift from the drawing, by a rounding error each, when the page is zoomed. */
.sheet li { position: absolute; counter-increment: row }
.sheet li::before {
  content: counter(row); position: absolute; left: 0; width: 42px; color: var(--faint); text-align: right;
  white-space: nowrap;
}
.sheet li > * { overflow: hidden; font: inherit; text-overflow: ellipsis; white-space: nowrap }
.sheet li > b { color: var(--side) }
.sheet li.critical > b { color: var(--critical); font-weight: 700 }
.sheet li:hover { background: var(--panel) }
.sheet li.hit { background: var(--hit) }
.sheet li.current, .sheet li:target { outline: 2px solid var(--mark); outline-offset: -2px }
.lanes { position: absolute; left: 48px; z-index: 1; pointer-events: none }
path { fill: none }
path.side { stroke: var(--side) }
path.critical { stroke: var(--critical) }
.edges { stroke-width: 1.4 }
.edges.critical { stroke-width: 3 }
.dots { stroke-width: 9; stroke-linecap: round }
.dots.critical { stroke-width: 10; stroke-linecap: square }

.overview {
  position: absolute; right: 0; width: 68px; height: 100%; padding: 0 4px; background: var(--panel); cursor: pointer;
  touch-action: none;
}
.overview .side { opacity: .55 }
.overview rect { fill: transparent }
.overview .hits, .overview .window { stroke-width: 2; vector-effect: non-scaling-stroke }
.overview .hits { stroke: var(--mark) }
.overview .window { stroke: var(--ink); fill: var(--ink); fill-opacity: .1 }

.lines, .names, .fused { margin-top: 8px }
.fused pre { padding: 5px 10px; background: var(--paper); overflow-x: auto }
.lines th, .lines td, .fused th, .fused td { padding: 2px 14px 2px 0; text-align: left; vertical-align: baseline }
.lines th, .fused th { color: var(--faint); font-weight: 400 }
.lines tr > :nth-child(-n + 2) { text-align: right; white-space: nowrap }
.names ol { padding-left: 48px; font: 12px/1.5 var(--mono) }
.names li:target { background: var(--hit) }
"""
)
