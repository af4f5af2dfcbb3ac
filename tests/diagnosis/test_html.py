import html
import json
import math
import os
import re
import subprocess
from dataclasses import replace

import pytest

import pipestats as ps
from pipestats.render.html.charts import Axis
from pipestats.stats import InFlight, Worker, text
from tests.conftest import tool

ODD = "</title></style><img src=x>\"'&amp;"
KEY = "<script>document.title='ran'</script>"

# Runs in the browser, on a page that holds the report in a frame and the fragment beside it.
PROBE = """
<h1>host</h1><table><tr><td class="ps-note">host</td></tr></table><svg><text>host</text></svg>
<iframe width="1100" height="800" srcdoc="{page}"></iframe><div id="cell"></div><pre id="out"></pre>
<script>onload = () => {{
  const host = [...document.querySelectorAll("body, body > :is(h1, table, svg), td, text")];
  const looks = () => JSON.stringify(host.map(node => {{
    const style = getComputedStyle(node);
    return ["color", "background", "font", "margin", "padding", "border", "fill", "display",
      "box-sizing"].map(name => style.getPropertyValue(name));
  }}));
  const before = looks();
  document.getElementById("cell").innerHTML = {fragment};
  const page = document.querySelector("iframe").contentDocument;
  const all = selector => [...page.querySelectorAll(selector)];
  const style = getComputedStyle(page.querySelector(".pipestats"));
  const box = node => node.getBoundingClientRect();
  document.getElementById("out").textContent = JSON.stringify({{
    leaks: looks() != before, colours: [style.backgroundColor, style.color],
    title: page.title, text: page.body.innerText, headings: all("h2").map(h => h.textContent),
    foreign: all("img, script, link, [src], [href]").length,
    marked: all(".ps-node.ps-hot title").map(node => node.textContent),
    overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    spills: all(".ps-node text").filter(
      node => box(node).right > box(node.parentNode.querySelector("rect")).right).length,
    misaligned: all("th svg").filter(axis => Math.abs(
      box(axis).left - box(axis.closest("table").querySelector(
        `td:nth-child(${{axis.parentNode.cellIndex + 1}}) svg`)).left) > 1).length,
  }});
}}</script>
"""


@pytest.fixture
def report(clock, agg):
    values = [{"x": math.nan if i == 7 else 271828.0} for i in range(400)]
    scan = {"on_nonfinite": "count", "key": lambda _: KEY, "by": lambda _: "<b>group"}
    read = ps.watch(clock.paced(0.001, values), "read", aggregator=agg, **scan)
    decode = ps.stage(lambda x: clock.sleep(0.008) or x, ODD, aggregator=agg)
    for _ in ps.watch(map(decode, read), "train", aggregator=agg):
        clock.sleep(0.001)
    return ps.report(agg)


def browse(folder, source, *flags):
    (folder / "probe.html").write_text(f'<!doctype html><meta charset="utf-8">{source}', "utf-8")
    offline = "quic background-networking component-update sync gpu"
    command = [tool("chromium"), "--headless", "--no-first-run", "--dump-dom", *flags]
    command += [f"--disable-{name}" for name in offline.split()]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command.append((folder / "probe.html").as_uri())
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=240, check=True)
    return json.loads(html.unescape(re.search('<pre id="out">(.+?)</pre>', done.stdout)[1]))


@pytest.mark.parametrize("dark", [False, True])
def test_in_a_browser(tmp_path, report, dark):
    fragment = json.dumps(report._repr_html_()).replace("<", "\\u003c")
    source = PROBE.format(page=html.escape(report.to_html()), fragment=fragment)
    seen = browse(tmp_path, source, f"--blink-settings=preferredColorScheme={int(not dark)}")
    paper, ink = (max(map(int, re.findall(r"\d+", colour))) for colour in seen["colours"])
    assert (ink - paper if dark else paper - ink) > 150
    assert (seen["title"], seen["foreign"], seen["marked"]) == ("pipestats: input-bound", 0, [ODD])
    for phrase in (f"T{report.headline[1:]}", *report.advice, KEY, "<b>group"):
        assert phrase in seen["text"]
    sections = (
        "Pipeline",
        "Findings",
        "Where the time goes",
        "History",
        "Workers",
        "Latency",
        "Size",
    )
    sections += ("Groups",)
    assert seen["headings"] == list(sections)
    assert [name for name in ("leaks", "overflow", "spills", "misaligned") if seen[name]] == []


def test_it_loads_nothing_and_shows_no_contents(report):
    assert not re.search(r"url\(|@import|https?:|<script|271,?828", report.to_html())


def test_a_saved_snapshot_gives_the_same_page(report):
    assert ps.report(ps.Snapshot.from_json(report.snapshot.to_json())).to_html() == report.to_html()


def test_the_timeline_covers_only_the_stretch_that_is_still_known(report):
    kept = len(report.snapshot["train"].lanes[0].timeline)
    seconds = float(re.search(r"The last ([\d.]+) s", report.to_html())[1])
    assert kept < 400 and seconds == pytest.approx(kept * 0.01, abs=0.011)


@pytest.mark.parametrize("values", [[0], [0, 0, 1, 2**55], [5] * 9, list(range(1000, 9000, 7))])
def test_a_histograms_bars_hold_every_element(values):
    histogram = ps.Histogram.of(values)
    bars = re.findall(r"<title>([\d,]+) up to", Axis([histogram], text.size).draw(histogram))
    assert sum(int(count.replace(",", "")) for count in bars) == len(values)


def test_a_stall_is_marked_and_shows_its_stack(report):
    call = InFlight("read", "main", Worker(), 3, 0.0, 90.0, stack='File "<a>"\n  wait()')
    page = ps.report(replace(report.snapshot, in_flight=(call,))).to_html()
    assert "<pre>File &quot;&lt;a&gt;&quot;\n  wait()\n</pre>" in page
    assert re.search('ps-bad"><title>read</title>.*?>stalled', page)


def test_nothing_is_blamed_when_the_loop_hardly_waits(clock, agg):
    for _ in ps.watch(clock.paced(0.001, range(20)), "train", aggregator=agg):
        clock.sleep(0.1)
    body = ps.report(agg).to_html().rpartition("</style>")[2]
    assert "consumer-bound" in body
    assert "ps-hot" not in body and "share of the" not in body


def test_pipelines_without_elements(agg):
    assert "<h1>No stage has produced an element</h1>" in ps.report(agg).to_html()
    ps.watch([1], "idle", aggregator=agg)
    page = ps.report(agg).to_html()
    assert "saw nothing" in page and not re.search(r"\bnan\b", page)
