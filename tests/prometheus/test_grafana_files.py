import json
import re
import subprocess
import sys

import pytest

from pipestats.exporters.metrics import metrics as all_metrics
from tests.prometheus.helpers import ROOT, promtool

GRAFANA = ROOT / "grafana"


def test_the_committed_dashboard_is_current():
    pytest.importorskip("grafana_foundation_sdk", reason="Grafana's SDK needs Python 3.11")
    built = subprocess.check_output([sys.executable, GRAFANA / "generate.py"], text=True)
    advice = "run: python grafana/generate.py > grafana/dashboard.json"
    assert built == (GRAFANA / "dashboard.json").read_text(), advice


def test_panels_have_units_descriptions_and_places_of_their_own():
    panels = json.loads((GRAFANA / "dashboard.json").read_text())["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    cells = [
        (at["x"] + x, at["y"] + y)
        for at in (panel["gridPos"] for panel in panels)
        for x in range(at["w"])
        for y in range(at["h"])
    ]
    assert len(set(cells)) == len(cells) and max(x for x, _ in cells) == 23
    for panel in panels:
        if panel["type"] != "row":
            assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
            assert panel["datasource"]["uid"] == "${datasource}"


def test_the_configuration_is_valid():
    assert "27 rules found" in promtool("check", "config", GRAFANA / "prometheus.yml")


def test_alerts_fire_and_stay_quiet():
    assert "SUCCESS" in promtool("test", "rules", GRAFANA / "alerts.test.yml")


def test_every_alert_is_tested_documented_and_built_on_real_metrics():
    rules = (GRAFANA / "alerts.yml").read_text()
    alerts = set(re.findall(r"alert: (\w+)", rules))
    assert set(re.findall(r"alertname: (\w+)", (GRAFANA / "alerts.test.yml").read_text())) == alerts
    docs = (ROOT / "docs/grafana.md").read_text()
    assert set(re.findall(r"^\| `(Pipestats\w+)`", docs, re.M)) == alerts
    assert set(re.findall(r"pipestats_\w+", rules)) <= {metric.name for metric in all_metrics()}


def test_the_compose_file_listens_on_loopback_and_mounts_files_that_exist():
    compose = (GRAFANA / "compose.yml").read_text()
    addresses = re.findall(r"(?:listen-address=|HTTP_ADDR: )([^:\s]*)", compose)
    assert addresses == ["127.0.0.1"] * compose.count("image:")
    mounts = re.findall(r"- \./([^:]+):", compose)
    assert mounts and [name for name in mounts if not (GRAFANA / name).exists()] == []
