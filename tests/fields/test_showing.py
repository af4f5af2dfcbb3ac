"""Fields, rows and groups in the report."""

import json

import numpy as np
import pyarrow as pa

from pipestats.diagnosis import diagnose


def report_of(agg):
    return diagnose(agg.snapshot())


def words(report):
    return [line.split() for line in str(report).splitlines()]


def test_fields_are_shown_and_text_is_not(agg, watch):
    day = pa.array([86400, None], pa.timestamp("s"))
    table = pa.table({"label": [0, 2], "name": ["secret", "hush"], "day": day})
    list(watch([{"t": table, "x": np.full((2, n), 0.5, "f4")} for n in (3, 4)], fields=True))
    report = report_of(agg)
    assert ["t.label", "int64", "0%", "0", "1", "2", "2"] in words(report)
    assert ["t.name", "string", "0%", "len", "4", "len", "5", "len", "6", "~2"] in words(report)
    assert ["t.day", "timestamp", "50%", *["1970-01-02"] * 3, "1"] in words(report)
    assert ["x", "float32", "2x?", "0%", "0.5", "0.5", "0.5", "~1"] in words(report)
    assert "0: 2 · 2: 2" in report.to_html()
    assert "secret" not in str(report) + report.to_html() + report.to_json()


def test_a_thousand_columns_stay_short(agg, watch):
    list(
        watch(
            [{f"{'c' * 70}{n}": sign * 1e308 for n in range(1000)} for sign in (1, -1)], fields=True
        )
    )
    report = report_of(agg)
    lines = str(report).splitlines()
    assert len(lines) < 35 and max(map(len, lines)) <= 80 and "980 more fields" in str(report)
    assert "970 more fields" in report.to_html()


def test_a_filter_that_drops_every_row_and_groups(agg, watch):
    read = watch([pa.table({"n": range(500)})] * 4, "read", by=lambda table: "east")
    list(watch((table.slice(0, 0) for table in read), "filter"))
    report = report_of(agg)
    assert ["(rows)", "2,000", "0"] in words(report) and "(rows)" in report.to_html()
    assert 'Rows of "read" by group: east 2,000 (100%)' in str(report)
    row = json.loads(report.to_json())["stages"][0]
    assert [row[key] for key in ("elements_in", "elements", "rows_in", "rows")] == [4, 4, 2000, 0]
