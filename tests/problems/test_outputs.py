"""Where problems show."""

import contextlib
import json
from dataclasses import replace

import pytest

import pipestats as ps
from pipestats.cli.recent import Recent
from tests.cli.conftest import PIPESTATS, cli, execute, home, start, write  # noqa: F401
from tests.cli.test_top import drawn

MESSAGE = '"read" raised ZeroDivisionError at <b>.jpg (element 0, main).'


@pytest.fixture
def failing(agg, watch, clock):
    """The history of a loop that is input-bound, and whose first read failed."""
    history = Recent(agg.snapshot())
    with contextlib.suppress(ZeroDivisionError):
        ps.stage(lambda _: 1 / 0, "read", aggregator=agg)("<b>.jpg")
    list(watch(clock.paced(0.1, range(30))))
    history.add(agg.snapshot())
    return history


def test_problems_lead_in_every_form(agg, failing):
    report = ps.report(aggregator=agg)
    assert str(report).startswith(f"ERROR: {MESSAGE}\nINPUT-BOUND")
    assert str(report).count("raised") == 1
    page = report.to_html().rpartition("</style>")[2]
    assert page.index("&lt;b&gt;.jpg") < page.lower().index("input-bound")
    assert drawn(failing.frame(), 80)[1] == f"ERROR: {MESSAGE}"
    for form in (json.loads(report.to_json()), failing.frame().to_dict()):
        (one,) = form["problems"]
        assert (one["kind"], one["key"], one["message"]) == ("error", "<b>.jpg", MESSAGE)


def test_top_advises_no_workers_while_the_whole_run_has_duplicates(failing):
    frame = failing.frame()
    whole = replace(frame.whole, problems=(ps.Problem("duplicates", "Half is repeated."),))
    judged = replace(frame.judged, advice=("It waits: add workers.",))
    assert drawn(replace(frame, whole=whole, judged=judged), 80)[-1] == "It waits."


def test_prometheus_counts_by_kind_and_tag_alone():
    client = pytest.importorskip("prometheus_client")
    registry = client.CollectorRegistry()
    read = ps.stage(open, "read", aggregator=ps.PrometheusAggregator(registry))
    for name in ("missing.jpg", "gone.jpg", None):
        with contextlib.suppress(OSError, TypeError):
            read(name)
    assert registry.get_sample_value("pipestats_problems", {"kind": "error", "tag": "read"}) == 3
    assert b".jpg" not in client.generate_latest(registry)


def test_a_killed_programs_report_has_its_problems(start, cli):  # noqa: F811
    program = start("""
        import time, pipestats as ps
        try:
            ps.stage(open, "read")("missing.jpg")
        except OSError:
            print(flush=True)
        time.sleep(600)
    """)
    program.kill()
    program.wait()
    assert "raised FileNotFoundError at missing.jpg" in cli("report", program.pid).out


@pytest.mark.usefixtures("quick_torch")
def test_run_leads_with_the_crash_and_names_the_batch_of_a_nan_loss(home):  # noqa: F811
    pytest.importorskip("torch")
    source = """\
        import torch
        weight = torch.ones((), requires_grad=True)
        for batch in torch.utils.data.DataLoader(range(40), 4):
            (weight * (batch != 9) / (batch != 9)).sum().backward()
            assert 13 not in batch
    """
    write(home / "job.py", source)
    done = execute(*PIPESTATS, "run", "--check", "job.py")
    report = " ".join(done.stderr.partition("AssertionError\n\n")[2].split())
    assert done.returncode == 1
    assert report.startswith("ERROR: The run crashed with AssertionError at job.py:5.")
    assert "which held samples 12, 13, 14, 15. NONFINITE: The loss was NaN at step 3" in report
    assert "samples 8, 9, 10, 11. The inputs were scanned and clean" in report
    assert "UNKNOWN" in report
    assert "cost most" not in report
