"""The flights demo, and the Python blocks of the README and the docs, run as a user would."""

import re
from pathlib import Path

import pytest

import pipestats as ps

ROOT = Path(__file__).parent.parent
NEED_FRAMEWORKS = ("many-hosts.md", "trainers.md")  # tests/frameworks runs their blocks


def blocks():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        if page.name not in NEED_FRAMEWORKS:
            found = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
            for number, block in enumerate(found, 1):
                yield pytest.param(block, id=f"{page.name} {number}")


@pytest.mark.parametrize("block", list(blocks()))
def test_a_block_in_the_docs_runs(script, block):
    if "torch" in block:
        pytest.importorskip("torch")
    assert "Traceback" not in script(block.replace("port=9464", "port=0")).stderr


def test_the_docs_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_flights_tables_nulls_become_nan(agg):
    from examples import flights

    options = {"aggregator": agg, "on_nonfinite": "count"}
    batches = ps.watch(flights.read_flights(), "read", **options)
    list(ps.watch(map(flights.to_floats, batches), "floats", **options))
    read, floats = agg.snapshot().values()
    assert (read.rows, read.nan, read.nulls, floats.nan) == (336_776, 0, 44_083, 44_083)


def test_the_demo_shows_where(script):
    output = script((ROOT / "examples" / "flights.py").read_text()).stdout
    assert 'NaN first appears in "features": dep_time[296] of element 0' in output
    assert '"filter" before it held 10,121 nulls' in output
    spoiled = 'air_time in "read" has values about 64 times larger than usual from element 60'
    assert f"DataMonitor: RANGE: {spoiled}" in output
    assert re.findall(r"DataMonitor: (\w+)", output) == ["NONFINITE", "RANGE"]
    assert re.search(r"distance +int64 +0% +17 +1,040 +4,983 +214", output)
