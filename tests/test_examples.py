"""The flights demo, and the Python blocks of the README and the docs, run as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import pipestats as ps

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
NEED_FRAMEWORKS = ("docs/many-hosts.md", "docs/trainers.md")  # tests/frameworks runs their blocks


def blocks():
    for page in PAGES:
        if (name := page.relative_to(ROOT).as_posix()) not in NEED_FRAMEWORKS:
            found = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
            for number, block in enumerate(found, 1):
                yield pytest.param(block, id=f"{name} {number}")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / target).resolve() if target else page, anchor


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", one.lower()).replace(" ", "-") for one in headings]


@pytest.mark.parametrize("block", list(blocks()))
@pytest.mark.system
def test_a_block_in_the_docs_runs(script, block):
    if "torch" in block:
        pytest.importorskip("torch")
    assert "Traceback" not in script(block.replace("port=9464", "port=0")).stderr


def test_the_docs_links_lead_somewhere():
    broken = [
        f"{page.name} links to {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_manuals_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {target for target, _ in links(index)}
    assert {page.resolve() for page in PAGES[1:] if page != index} <= listed


@pytest.mark.system
def test_the_readmes_first_command_finds_the_slow_line_and_the_bad_row(tmp_path):
    command = re.search(r"^pipestats (run [^#\n]*)", PAGES[0].read_text(), re.MULTILINE)[1]
    run, *rest = command.split()
    saved = tmp_path / "run.json"
    arguments = [sys.executable, "-m", "pipestats", run, "--save", str(saved), *rest]
    text = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    assert 'Inf first appears in "ParquetWriter": speed[123] of element 77' in text
    lines = ps.report(ps.Snapshot.from_json(saved.read_text())).lines
    assert any("datetime.strptime" in line.source for line in lines)


def test_the_flights_tables_nulls_become_nan(agg):
    from examples import flights

    options = {"aggregator": agg, "on_nonfinite": "count"}
    batches = ps.watch(flights.read_flights(), "read", fields=True, **options)
    list(ps.watch(map(flights.to_floats, batches), "floats", **options))
    read, floats = agg.snapshot().values()
    assert (read.rows, read.nan, read.nulls, floats.nan) == (336_776, 0, 44_083, 44_083)
    miles = read.fields["distance"]
    assert (miles.min, round(miles.mean), miles.max, miles.distinct) == (17, 1040, 4983, 214)


@pytest.mark.system
def test_the_demo_shows_where(script):
    output = script((ROOT / "examples" / "flights.py").read_text()).stdout
    assert 'NaN first appears in "features": dep_time[296] of element 0' in output
    assert '"filter" before it held 10,121 nulls' in output
    spoiled = 'air_time in "read" has values about 64 times larger than usual from element 60'
    assert f"DataMonitor: RANGE: {spoiled}" in output
    assert re.findall(r"DataMonitor: (\w+)", output) == ["NONFINITE", "RANGE"]
    assert re.search(r"month +int64 +0% +1 +6.549 +12 +12", output)
