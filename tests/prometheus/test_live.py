"""One real Prometheus scrapes live pipelines with planted faults, and answers every panel's query.

The pipelines run on the test clock, so that each value is known beforehand.
"""

import contextlib
import json
import math
import multiprocessing
import re
import threading
import time
import urllib.parse

import numpy as np
import pytest

import pipestats as ps
from tests.conftest import Clock, eventually, use_clock
from tests.prometheus import helpers
from tests.prometheus.helpers import NAMES, ROOT, blocked, daemon, free_ports, get, promtool

DASHBOARD = json.loads((ROOT / "grafana/dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
STEPS, WINDOW, SAMPLES = 100, 600, 16
# Seconds per step. The slow rank waits in decode, and the others for it in their all-reduce.
RANKS = {"fed": (0.002, 0.097), "slow": (0.079, 0.020), "stuck": (0.002, 0.097)}
READ = 0.001
STALL = 90


class Prometheus:
    def __init__(self, port, ports):
        self.port, self.ports = port, ports

    def api(self, path, **parameters):
        return json.loads(get(self.port, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))[
            "data"
        ]

    def query(self, expression, at=""):
        found = self.api("query", query=expression, time=at)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def settled(self, since):
        """A moment at which each rank is up, and has been scraped often and after `since`."""

        def moment():
            at = time.time() - 1
            ready = self.query(
                f'timestamp(pipestats_running{{job="train"}}) > {since} and '
                f"count_over_time(pipestats_running[{WINDOW}s]) >= {SAMPLES}",
                at,
            )
            return (len(ready) == len(RANKS) and at) or time.sleep(0.1)

        return eventually(moment, 120)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    port, *others = free_ports(2 + len(RANKS))
    ports = dict(zip(["loader", *RANKS], others, strict=True))
    jobs = [
        {
            "job_name": job,
            "static_configs": [
                {"targets": [f"127.0.0.1:{ports[name]}"], "labels": {"instance": name}}
                for name in names
            ],
        }
        for job, names in (("loader", ["loader"]), ("train", RANKS))
    ]
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "500ms"},
        "rule_files": [str(ROOT / "grafana/alerts.yml")],
        "scrape_configs": jobs,
    }
    directory = tmp_path_factory.mktemp("prometheus")
    (directory / "config.yml").write_text(json.dumps(config))
    arguments = f"--config.file={directory}/config.yml", f"--storage.tsdb.path={directory}/data"
    with daemon("prometheus", port, *arguments):
        yield Prometheus(port, ports)


class Rows:
    def __len__(self):
        return 192

    def __getitem__(self, index):
        return np.zeros(250, np.float32)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_dataloader_with_two_workers_gives_exact_totals(prometheus, agg):
    data = pytest.importorskip("torch.utils.data")
    dataset = ps.watch(Rows(), NAMES[4], aggregator=agg)
    loader = ps.watch(data.DataLoader(dataset, 8, num_workers=2), "train", aggregator=agg)
    with ps.serve(prometheus.ports["loader"], aggregator=agg) as server:
        assert sum(len(batch) for _ in range(2) for batch in loader) == 384
        since = time.time()

        def totals(metric):
            series = f'pipestats_{metric}{{job="loader"}}'
            found = eventually(
                lambda: (
                    prometheus.query(f"{series} and timestamp({series}) > {since}")
                    or time.sleep(0.1)
                ),
                120,
            )
            return {labels["tag"]: value for labels, value in found}

        assert totals("elements_total") == {NAMES[4]: 384, "train": 48}
        assert totals("rows_total") == {NAMES[4]: 384, "train": 384}
        assert totals("element_size_bytes_sum") == {NAMES[4]: 384_000, "train": 384_000}
        assert promtool("check", "metrics", text=get(server.port)) == ""


def epoch(agg, clock, rank, faulty):
    decoding, training = RANKS[rank]

    def decode(number):
        clock.sleep(decoding)
        row = np.zeros(250, np.float32)
        row[:3] = math.nan if faulty and number == 7 else number
        return row

    read = ps.watch(
        clock.paced(READ, range(STEPS)),
        "read",
        aggregator=agg,
        by=lambda number: "code" if number % 4 == 0 else "web",
    )
    stage = ps.stage(decode, "decode", aggregator=agg, on_nonfinite="count")
    batches = ps.watch(map(stage, read), "train", aggregator=agg, rows=lambda _: 32)
    with ps.Run([ps.NaNMonitor(action=lambda finding: None)], agg) as run:
        for _ in run.steps(batches):
            clock.sleep(training)
            run.log(loss=0.5)


def side_work(agg, faulty):
    helpers.take_three(agg)
    parse = ps.stage(lambda make: make(), "parse", aggregator=agg)
    rows = [{"km": 2.0, "gate": None}, {"km": 4.0, "gate": 7}, {"km": 6.0 + faulty, "gate": 7}]
    rule = {"km": ps.Expect(max=6)}
    list(ps.watch(rows, "table", aggregator=agg, expect=rule))
    if faulty:
        with pytest.warns(ps.PipestatsWarning):
            parse(threading.Lock)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                parse(lambda: 1 / 0)


@pytest.fixture(scope="module")
def moment(prometheus):
    """When to ask. Each rank ran a clean epoch before its first scrape, and another after."""
    clock, aggs = Clock(), {rank: ps.InMemoryAggregator() for rank in RANKS}
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        use_clock(patch, clock)
        patch.delenv("LOCAL_RANK", raising=False)
        worker = context.Process(target=helpers.stay, args=(aggs["fed"], theirs))
        worker.start()
        stack.callback(lambda: ours.send("end") or worker.join())
        assert ours.poll(120)
        stack.enter_context(blocked(aggs["stuck"], "fetch"))
        clock.sleep(STALL - 6 * STEPS * 0.1)

        def work(faulty):
            side_work(aggs["fed"], faulty)
            for rank, agg in aggs.items():
                epoch(agg, clock, rank, faulty and rank == "slow")

        inbox = ps.watch(iter([1]), "inbox", aggregator=aggs["fed"], backlog=lambda: 7)
        next(inbox)
        work(faulty=False)
        for rank, agg in aggs.items():
            stack.enter_context(ps.serve(prometheus.ports[rank], aggregator=agg))
        eventually(lambda: len(prometheus.query('pipestats_running{job="train"}')) == 3, 120)
        eventually(lambda: len(prometheus.query("pipestats:elements_without_nan")) == 3, 120)
        work(faulty=True)
        yield prometheus.settled(time.time())


def filled(text, **variables):
    values = {"job": "train", "pipeline": ".*", "instance": ".*", "tag": ".*", "field": ".*"}
    values["__rate_interval"] = f"{WINDOW}s"
    return re.sub(r"\$(\w+)", lambda name: {**values, **variables}[name[1]], text)


def shown(prometheus, moment, title, **variables):
    """What the panel would draw: its values by legend."""
    values = {}
    for target in PANELS[title]["targets"]:
        for labels, value in prometheus.query(filled(target["expr"], **variables), moment):
            parts = re.split(r"{{(\w+)}}", target["legendFormat"])
            parts[1::2] = [labels.get(name, "") for name in parts[1::2]]
            legend = " ".join("".join(parts).split())
            assert legend not in values
            values[legend] = value
    return values


def rates(**totals):
    """What rate() makes of these increases: it adds up to 1.6 scrapes' worth by extrapolation."""
    return {
        legend.replace("_", " "): pytest.approx(total / WINDOW * 1.055, rel=0.053)
        for legend, total in totals.items()
    }


def near(values, rel=1e-3):
    return pytest.approx(values, rel=rel)


SLOW = {"instance": "slow"}
EXPECTED = {
    "Up?": ({}, {"train fed": 2, "train slow": 2, "train stuck": 2}),  # 2 is shown as "up".
    "Kinds of problem": ({"tag": "table|parse"}, {"train fed": 2}),
    "Error ratio": ({}, near({"parse": 2 / 3})),
    "Backlog": ({}, {"inbox": 7}),
    "Last success": ({}, {}),
    "Input-bound?": ({}, {"train fed": 1, "train slow": 2, "train stuck": 3}),
    "Bottleneck": ({}, {"decode train slow": 1}),
    "Stalls": ({}, near({"fetch train stuck": STALL})),
    "NaN and Inf": ({}, {"decode train slow": 3}),
    "Elements": ({"tag": "read|decode"}, rates(read=3 * STEPS, decode=3 * STEPS)),
    "Rows": (SLOW, rates(read=STEPS, decode=STEPS, train=32 * STEPS)),
    "Bytes": (SLOW, rates(read=8 * STEPS, decode=1000 * STEPS, train=1000 * STEPS)),
    "Self time by stage": (SLOW, rates(read=READ * STEPS, decode=0.079 * STEPS, train=0)),
    "Consumer's wait": ({**SLOW, "tag": "train"}, near({"train": 0.8}, 0.02)),
    "Latency": ({**SLOW, "tag": "decode"}, near({"decode p50": 0.079, "decode p99": 0.079}, 0.3)),
    "Element size": ({"tag": "decode"}, near({"decode p50": 768, "decode p99": 1018.88})),
    "Mix of groups": ({}, near({"read code": 0.25, "read web": 0.75})),
    "Buffers": ({}, near({"ahead": 3 / 12})),
    "Faults": ({}, rates(decode_nan=3, parse_errors=2, parse_unsized=1)),
    "Problems": ({"tag": "table|parse"}, {"table expectation": 1, "parse error": 2}),
    "Missing values": ({}, near({"table gate": 1 / 3})),
    "Field means": ({}, near({"table km": 25 / 6, "table gate": 7})),
    "Field extremes": ({"field": "km"}, {"table km min": 2, "table km max": 7}),
    "Wait by rank": ({}, near({"train fed": 0.03, "train slow": 0.8, "train stuck": 0.03}, 0.03)),
    "Steps by rank": ({}, rates(**{f"train_{rank}_train": STEPS for rank in RANKS})),
    "Live workers": ({}, {"train fed": 1, "train slow": 0, "train stuck": 0}),
    "Logged values": ({}, {"train train loss": 0.5}),
    "Monitor events": ({}, {"NaNMonitor nonfinite": 1}),
}
HEATMAPS = {"Latency heatmap": 0.079, "Size heatmap": 1000}


@pytest.mark.parametrize("title", [title for title in PANELS if title not in HEATMAPS])
def test_a_panel_shows_what_was_planted(prometheus, moment, title):
    variables, expected = EXPECTED[title]
    assert shown(prometheus, moment, title, **variables) == expected


@pytest.mark.parametrize(("title", "value"), HEATMAPS.items())
def test_a_heatmap_has_every_element_in_the_right_bucket(prometheus, moment, title, value):
    buckets = shown(prometheus, moment, title, tag="decode", **SLOW)
    assert len(buckets) > 20
    assert buckets == rates(**{le: STEPS * (value <= float(le)) for le in buckets})


@pytest.mark.parametrize("title", ["Bottleneck", "Stalls", "NaN and Inf"])
def test_a_tile_says_none_only_where_it_has_looked(prometheus, moment, title):
    assert shown(prometheus, moment, title, instance="fed") == {"none": 0}
    assert shown(prometheus, moment, title, instance="absent") == {}


def test_the_variables_offer_the_jobs_instances_and_tags(prometheus, moment):
    offered = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found = prometheus.api(f"label/{label}/values", **{"match[]": filled(series, **SLOW)})
        offered[variable["name"]] = set(found) - {"loader"}
    assert offered.pop("field") == offered.pop("pipeline") == set()
    assert offered == {"job": {"train"}, "instance": set(RANKS), "tag": {"read", "decode", "train"}}


def test_the_alerts_see_the_planted_faults(prometheus, moment):
    expected = {
        ("PipestatsNonFinite", "slow", "decode"),
        ("PipestatsDataChanged", "fed", "table"),
        ("PipestatsErrors", "fed", "parse"),
        ("PipestatsStalled", "stuck", "fetch"),
        ("PipestatsInputBound", "slow", "train"),
        ("PipestatsStragglingRank", "slow", "train"),
    }

    def raised():  # pending or firing: most wait for minutes before they fire
        alerts = [alert["labels"] for alert in prometheus.api("alerts")["alerts"]]
        return {(a["alertname"], a["instance"], a["tag"]) for a in alerts if a["job"] == "train"}

    eventually(lambda: raised() == expected or time.sleep(0.1), 60)
