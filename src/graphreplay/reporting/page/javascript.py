"""The page's script: search, a live overview, and tooltips. It is constant, so no name of the user's can reach it."""

SCRIPT = r"""
"use strict";

function fullText(row) {
  const link = row.querySelector('a[href^="#k"]');
  const kernel = link ? document.getElementById(link.hash.slice(1)).textContent : "";
  return [...row.children].map(cell => cell.textContent).concat(kernel).filter(Boolean).join("\n");
}

function addSearch(figure, rows, centreOn) {
  const find = figure.querySelector(".find"), input = find.querySelector("input");
  let hits = [], current = 0, texts;

  function step(by) {
    figure.querySelector(".current")?.classList.remove("current");
    find.querySelector("output").value = input.value.trim() && "no match";
    if (!hits.length) return;
    current = (current + by + hits.length) % hits.length;
    find.querySelector("output").value = `${current + 1} of ${hits.length}`;
    rows[hits[current]].classList.add("current");
    centreOn((hits[current] + 0.5) / rows.length);
  }

  input.addEventListener("input", () => {
    texts ??= rows.map(row => fullText(row).toLowerCase() + "\n");
    const query = input.value.trim().toLowerCase();
    // Line 4 is not line 41.
    const endings = /:\d+$/.test(query) ? ["\n", " "] : [""];
    const isHit = texts.map(text => query !== "" && endings.some(ending => text.includes(query + ending)));
    rows.forEach((row, index) => row.classList.toggle("hit", isHit[index]));
    hits = [...rows.keys()].filter(index => isHit[index]);
    figure.querySelector(".hits")?.setAttribute("d", hits.map(index => `M70 ${index}.5H100`).join(""));
    current = 0;
    step(0);
  });
  input.addEventListener("keydown", event => event.key === "Enter" && step(event.shiftKey ? -1 : 1));
  for (const button of find.querySelectorAll("button")) button.addEventListener("click", () => step(+button.value));
  find.hidden = false;
}

function linkOverview(overview, scroller, rowCount, centreOn) {
  function showWindow() {
    const rowsPerPixel = rowCount / (scroller.scrollHeight || 1), window = overview.querySelector(".window");
    window.setAttribute("y", scroller.scrollTop * rowsPerPixel);
    window.setAttribute("height", scroller.clientHeight * rowsPerPixel);
  }

  function follow(event) {
    const box = overview.getBoundingClientRect();
    centreOn((event.clientY - box.top) / box.height);
  }

  overview.querySelectorAll("a").forEach(link => link.remove());
  overview.addEventListener("pointerdown", event => {
    event.preventDefault();
    overview.setPointerCapture(event.pointerId);
    follow(event);
  });
  overview.addEventListener("pointermove", event => overview.hasPointerCapture(event.pointerId) && follow(event));
  scroller.addEventListener("scroll", showWindow);
  showWindow();
}

function addControls(figure) {
  const scroller = figure.querySelector(".scroller"), overview = figure.querySelector(".overview");
  const rows = [...scroller.querySelectorAll("li")];
  const centreOn = share => scroller.scrollTop = share * scroller.scrollHeight - scroller.clientHeight / 2;
  addSearch(figure, rows, centreOn);
  if (overview) linkOverview(overview, scroller, rows.length, centreOn);
  scroller.addEventListener("pointerover", event => {
    const row = event.target.closest("li");
    if (row) row.title ||= fullText(row);
  });
}

document.querySelectorAll("figure").forEach(addControls);
for (const graph of document.querySelectorAll(".graph:not([open])")) {
  graph.addEventListener("toggle", () => {
    for (const unbuilt of graph.querySelectorAll("noscript")) unbuilt.outerHTML = unbuilt.textContent;
    graph.querySelectorAll("figure").forEach(addControls);
  }, { once: true });
}
"""
