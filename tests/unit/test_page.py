"""A report as a page, as a notebook's fragment, and as text."""

import base64
import dataclasses
import hashlib
import itertools
import re
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

import graphreplay as gr
from graphreplay.ir.picture import Node
from graphreplay.ir.source import Source
from graphreplay.reasons import Reason
from graphreplay.reporting.summary import GraphSummary
from graphreplay.reporting.text import short_kernel_name

MANGLED = "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_15CUDAFunctor_addIfEESt5arrayIPcLm3EEEEviT0_T1_"
HOSTILE = "</title></noscript></script>\"'><img src=x>&lt;\x00\x1b\u202e\udc80é"
SPELLED = "</title></noscript></script>\"'><img src=x>&lt;\\x00\\x1b\\u202e\\udc80é"


@dataclasses.dataclass
class Element:
    tag: str
    attributes: dict
    content: list

    @property
    def text(self):
        return "".join(each if isinstance(each, str) else each.text for each in self.content)

    def all(self, tag=None, kind=None):
        found = []
        for child in self.content:
            if isinstance(child, Element):
                if tag in (None, child.tag) and kind in (None, child.attributes.get("class")):
                    found.append(child)
                found += child.all(tag, kind)
        return found


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {}, [])]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, dict(attributes), [])
        self.open[-1].content.append(element)
        if tag not in ("meta", "input", "br"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, text):
        self.open[-1].content.append(text)


def parsed(html):
    parser = Parser()
    parser.feed(html)
    (root,) = parser.open
    return root


def node(op, *after, kernel="", source=()):
    return Node(op, kernel, Source(*source), after)


def report_of(*pictures, reasons=()):
    graphs = [GraphSummary(n, "x", "", len(each), n, [], 0, tuple(each)) for n, each in enumerate(pictures, 1)]
    return gr.Report("step", "cuda", len(graphs), 1200, 34, list(reasons), graphs, 3 << 20)


def report_full_of(text):
    """Every string that a report holds."""
    source = (text, 1, f"{text}:2")
    picture = (node(text, kernel=text, source=source), node("", 0, kernel=text * 200, source=source))
    graph = GraphSummary(1, text, text, 2, 1, [text], 1, picture, picture)
    return gr.Report(text, text, 2, 2, 1, [Reason(text, text, text, 1, text)], [graph, dataclasses.replace(graph)])


def labels(page):
    return [[cell.text for cell in row.content] for figure in page.all("figure") for row in figure.all("li")]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "model.py").write_text("import torch\n    y = x[x < 0]  # <b>\x1b\n")
    return str(tmp_path / "model.py")


def test_the_page_gives_calls_memory_and_reasons(file):
    page = parsed(report_of([node("add")], reasons=[Reason("io", "it prints", file, 2, "Do not.")]).to_html())
    counts = {name.text: value.text for name, value in zip(page.all("dt"), page.all("dd"), strict=True)}
    assert counts == {
        "calls replayed": "1,200",
        "calls run plainly": "34",
        "graphs captured": "1",
        "memory held": "3.0 MiB",
    }
    (reason,) = page.all("article")
    for part in ("it prints", f"{file}:2", "y = x[x < 0]  # <b>\\x1b", "Do not."):
        assert part in reason.text


def test_nodes_carry_their_op_line_and_kernel(file, tmp_path, monkeypatch):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "layers.py").write_text("x @ w\n")
    monkeypatch.syspath_prepend(tmp_path)
    picture = [
        node("add", kernel=MANGLED, source=(file, 1)),
        node("", 0, kernel="triton_fused_0", source=("gone.py", 7)),
        node("mm", 1, kernel="memset", source=(file, 1, "library/layers.py:1")),
        node("stop for the host", 2),
    ]
    page = parsed(report_of(picture).to_html())
    assert labels(page) == [
        ["add", "model.py:1", "import torch", "vectorized_elementwise_kernel"],
        ["triton_fused_0", "gone.py:7", "", "triton_fused_0"],
        ["mm", "model.py:1", "layers.py:1 x @ w", "memset"],
        ["stop for the host", "", ""],
    ]
    (link,) = page.all("a")
    assert [each.text for each in page.all("li") if f"#{each.attributes['id']}" == link.attributes["href"]] == [MANGLED]


@pytest.mark.parametrize(
    ("kernel", "short"),
    [
        ("_Z5saxpy6float4Pf", "saxpy"),
        ("_ZN2at6native12_GLOBAL__N_1L7softmaxIfEEvPT_", "softmax"),
        ("_Z", "_Z"),
        ("sm90_xmma_gemm", "sm90_xmma_gemm"),
    ],
)
def test_kernel_names_are_shortened(kernel, short):
    assert short_kernel_name(kernel) == short


def test_the_critical_path_is_marked():
    picture = [node("a"), node("short", 0), node("b", 0), node("c", 2), node("d", 1, 3)]
    page = parsed(report_of(picture).to_html())
    assert [row.content[0].text for row in page.all("li", "critical")] == ["a", "b", "c", "d"]
    assert "4 nodes on the critical path" in page.all("figcaption")[0].text
    assert "the longest chain of nodes" in page.text


def test_1500_labels_do_not_overlap_and_each_is_level_with_its_dot():
    picture = [node(f"op{n}", *{n - 1 - n % 2, 1499 - n} & set(range(n))) for n in range(1500)]
    page = parsed(report_of(picture).to_html())
    height = int(re.search(r"--row: (\d+)px", page.all("style")[0].text)[1])
    rows = page.all("li")
    tops = [int(re.fullmatch(r"top:(\d+)px", row.attributes["style"])[1]) for row in rows]
    assert len({row.all("b")[0].text for row in rows}) == 1500
    assert min(below - above for above, below in itertools.pairwise(tops)) >= height >= 18
    for kind, mark in (("dots critical", "critical"), ("dots side", None)):
        dots = [int(y) for y in re.findall(r"M\d+ (\d+)", page.all("path", kind)[0].attributes["d"])]
        marked = [top for top, row in zip(tops, rows, strict=True) if row.attributes.get("class") == mark]
        assert dots == [top + height // 2 for top in marked] != []
    anchors = {f"#{row.attributes['id']}" for row in rows}
    for holder in (page.all("svg", "overview")[0], page.all("ol")[0]):
        assert set() < {link.attributes["href"] for link in holder.all("a")} <= anchors


def test_only_the_busiest_of_64_graphs_is_built_at_once():
    page = parsed(report_of(*[[node("add")]] * 64).to_html())
    states = [
        ("open" in each.attributes, len(each.all("noscript")), len(each.all("figure")))
        for each in page.all("details", "graph")
    ]
    assert states == [(False, 1, 1)] * 63 + [(True, 0, 1)]


@pytest.mark.parametrize("render", [gr.Report.to_html, gr.Report._repr_html_])
def test_names_stay_text(render):
    html = render(report_full_of(HOSTILE))
    hostile, tame = parsed(html), parsed(render(report_full_of("tame")))
    assert [(each.tag, *each.attributes) for each in hostile.all()] == [(e.tag, *e.attributes) for e in tame.all()]
    assert SPELLED in hostile.text
    assert html.replace("\n", "").isprintable()


def test_text_obeys_no_control_character():
    text = str(report_full_of(HOSTILE))
    assert SPELLED in text and text.replace("\n", "").isprintable()


def test_the_page_needs_no_other_file_and_its_policy_admits_its_script():
    html = report_of([node("add", kernel=MANGLED)] * 30).to_html()
    page = parsed(html)
    assert not re.search(r"https?:|src=|url\(|@import|href=\"[^#]", html)
    (script,) = page.all("script")
    digest = base64.b64encode(hashlib.sha256(script.text.encode()).digest()).decode()
    assert f"script-src 'sha256-{digest}'" in page.all("meta")[1].attributes["content"]


@pytest.mark.parametrize("report", [gr.Report("f", "off", 0, 0, 0, [], []), report_of([])], ids=["calls", "nodes"])
def test_a_page_without(report):
    assert parsed(report.to_html()).all("figure") == []


@pytest.mark.parametrize("kind", [str, lambda path: path], ids=["str", "Path"])
def test_the_page_is_written_as_utf8(tmp_path, kind):
    report = report_full_of(HOSTILE)
    assert report.to_html(kind(tmp_path / "é.html")) == (tmp_path / "é.html").read_bytes().decode() == report.to_html()


@pytest.mark.parametrize("path", ["missing/page.html", ".", "", "a\0b", 1, b"page.html"])
def test_a_bad_path_is_named(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gr.InputError, match=re.escape(repr(path))):
        report_of().to_html(path)
    assert list(tmp_path.iterdir()) == []


def test_a_notebook_gets_a_fragment_that_keeps_to_itself(file):
    report = report_of([node("add")] * 1500, reasons=[Reason("io", "it prints", file, 2, "Do not.")])
    fragment = parsed(report._repr_html_())
    for part in ("1,200 replayed", "34 run plainly", "3.0 MiB", "1,500", "it prints", "y = x[x < 0]", "Do not."):
        assert part in fragment.text
    assert {each.tag for each in fragment.all()} <= {"div", "code", "b", "pre", "table", "tr", "th", "td"}
    assert [each.text for each in parsed(report_of(*[[]] * 64)._repr_html_()).all("summary")] == ["64 graphs"]


def test_a_terminal_gets_each_reason_with_its_line_and_its_fix(file):
    report = report_of(reasons=[Reason("io", "it prints", place, 1, "Do not.") for place in (file, "<unknown>")])
    assert str(report).splitlines() == [
        "step() on cuda: 0 captured, 1200 replayed, 34 run plainly",
        f"  {file}:1: it prints.",
        "    > import torch",
        "    fix: Do not.",
        "  <unknown>:1: it prints.",
        "    fix: Do not.",
    ]
    printed = []
    report._repr_pretty_(SimpleNamespace(text=printed.append), False)
    assert printed == [str(report)]
