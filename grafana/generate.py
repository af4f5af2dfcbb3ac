"""Prints the dashboard: python grafana/generate.py > grafana/dashboard.json"""

import itertools
import json

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync
from panels import heat, label_variable, lines, tiles

PIPELINE = 'job=~"$job", pipeline=~"$pipeline"'
PROCESS = f'{PIPELINE}, instance=~"$instance"'
STAGE = f'{PROCESS}, tag=~"$tag"'
# What tells one process from another. `pipeline` and `rank` are there only where they were set.
WHO, WHO_LEGEND = "job, pipeline, instance, rank", "{{job}} {{pipeline}} {{instance}} {{rank}}"
MOST_TILES, MOST_LINES = 8, 20
SILENT_SECONDS = 600  # as in the alert PipestatsJobSilent


def rate(metric, by="tag", where=STAGE):
    """Pipelines stay apart, but for a heatmap, which has room for one series of buckets."""
    by = by if by == "le" else f"pipeline, {by}"
    return f"sum by ({by}) (rate(pipestats_{metric}{{{where}}}[$__rate_interval]))"


def per_tag(metric):
    return rate(metric), "{{tag}}"


def quantiles(metric):
    buckets = rate(f"{metric}_bucket", "tag, le")
    return [(f"histogram_quantile({p / 100}, {buckets})", f"{{{{tag}}}} p{p}") for p in (50, 99)]


def culprits(metric, combine="max"):
    """The stages for which the metric isn't 0. "none" is shown only where it was measured."""
    series = f"pipestats_{metric}{{{STAGE}}}"
    found = f"topk({MOST_TILES}, {combine} by ({WHO}, tag) ({series}) > 0)"
    none = f'label_replace(max({series}), "tag", "none", "", "")'
    return f"{found} or on () {none}", "{{tag}} " + WHO_LEGEND


def health():
    """What someone who has been paged looks at first."""
    outcome = f"pipestats_outcome{{{PROCESS}}} == 1"
    was_there = f"last_over_time(pipestats_running{{{PROCESS}}}[1h])"
    silent = f"time() - pipestats_sent_timestamp_seconds{{{PROCESS}}} > {SILENT_SECONDS}"
    states = [
        ("finished", "text", f'{outcome} and pipestats_outcome{{outcome="succeeded"}}'),
        ("ended", "text", f'{outcome} and pipestats_outcome{{outcome="unknown"}}'),
        ("up", "green", f"pipestats_running{{{PROCESS}}} == 1 unless {silent}"),
        ("down", "red", f"{was_there} == 1 unless (pipestats_running unless {silent})"),
        ("failed", "red", f'{outcome} and pipestats_outcome{{outcome="failed"}}'),
    ]
    codes = " or ".join(f"max by ({WHO}) ({on}) * {code}" for code, (*_, on) in enumerate(states))
    yield tiles(
        "Up?",
        "Worst first. Down: it was running in the last hour, and can no longer be scraped or has "
        "stopped pushing. A scraped job that has ended looks the same. Ended: it may have failed, "
        "since only a `with` block sees the status of sys.exit().",
        "none",
        f"topk({MOST_TILES}, {codes})",
        WHO_LEGEND,
        empty="no pipeline",
        names=[state[:2] for state in states],
        width=5,
    )
    kinds = f"count by ({WHO}, kind) (pipestats_problems{{{STAGE}}})"
    yield tiles(
        "Kinds of problem",
        "How many kinds each process has shown. `pipestats report PID` on its host explains them.",
        "short",
        f"topk({MOST_TILES}, count by ({WHO}) ({kinds}))",
        WHO_LEGEND,
        empty="none",
        width=5,
    )
    errors, elements = rate("errors_total"), rate("elements_total")
    yield tiles(
        "Error ratio",
        "The share of a stage's calls that raise.",
        "percentunit",
        f"topk({MOST_TILES}, {errors} / ({errors} + {elements}) > 0)",
        "{{pipeline}} {{tag}}",
        empty="none",
        bad_from=0.01,
        width=5,
    )
    yield tiles(
        "Backlog",
        "The work that is waiting, for stages wrapped with backlog=.",
        "short",
        f"topk({MOST_TILES}, max by (pipeline, tag) (pipestats_backlog{{{STAGE}}}))",
        "{{pipeline}} {{tag}}",
        empty="not watched",
        bad_from=None,
        width=4,
    )
    yield tiles(
        "Last success",
        "The time since a job that pushes or writes a textfile last ended without an exception.",
        "s",
        f"time() - max by (job, pipeline) (pipestats_last_success_timestamp_seconds{{{PIPELINE}}})",
        "{{job}} {{pipeline}}",
        empty="none",
        bad_from=None,
        width=5,
    )


def overview():
    yield from health()
    verdicts = [
        ("unknown", "text"),
        ("consumer-bound", "green"),
        ("input-bound", "orange"),
        ("stalled", "red"),
        ("idle", "green"),
    ]
    codes = " or ".join(
        f'pipestats_verdict{{{PROCESS}, verdict="{name}"}} * {code}'
        for code, (name, _) in enumerate(verdicts)
    )
    each = f"max by ({WHO}) ({codes})"
    yield tiles(
        "Input-bound?",
        "The verdict on each process's last half minute, worst first. Input-bound: its loop waits "
        "for data a fifth of the time or more. Consumer-bound: a faster input would gain little.",
        "none",
        f"{each} and topk({MOST_TILES}, {each} % {len(verdicts) - 1})",  # Idle ranks lowest.
        WHO_LEGEND,
        empty="no pipeline",
        names=verdicts,
    )
    yield tiles(
        "Bottleneck",
        "The stage to speed up first. There is none while the loop hardly waits.",
        "none",
        *culprits("bottleneck"),
        empty="no pipeline",
        names=[("-", "green"), ("fix first", "orange")],
    )
    yield tiles(
        "Stalls",
        "For how long a stage has been stuck, or unread while work waits. Stages that only wait "
        "for it are left out. `pipestats report PID` on that host gives the element and the stack.",
        "s",
        *culprits("stalled_seconds"),
        empty="no pipeline",
    )
    yield tiles(
        "NaN and Inf",
        "Values found since the process began. The stage furthest upstream is their origin. Only "
        "stages wrapped with on_nonfinite= are scanned.",
        "short",
        *culprits("nonfinite_values_total", "sum"),
        empty="not scanned",
    )


def throughput():
    yield lines("Elements", "Produced per second.", "cps", per_tag("elements_total"))
    yield lines("Rows", "Samples or tokens per second.", "rowsps", per_tag("rows_total"))
    yield lines(
        "Bytes",
        "Produced per second. Elements that could not be sized are left out: see Faults.",
        "Bps",
        per_tag("element_size_bytes_sum"),
    )


def time():
    yield lines(
        "Self time by stage",
        "Time in each stage, less the stages nested in it. 100% is one thread kept busy. A "
        "loader's own time is its wait for its workers.",
        "percentunit",
        per_tag("self_seconds_total"),
        width=12,
    )
    wait, consumer = rate("wait_seconds_total"), rate("consumer_seconds_total")
    yield lines(
        "Consumer's wait",
        "The share of its time that a stage's consumer waits for it, start-up included.",
        "percentunit",
        (f"{wait} / ({wait} + {consumer})", "{{tag}}"),
        width=12,
    )
    yield lines(
        "Latency",
        "Time to produce an element, upstream included. Estimated from buckets.",
        "s",
        *quantiles("latency_seconds"),
        width=12,
    )
    yield heat(
        "Latency heatmap",
        "Elements per second at each latency. Choose one tag. Behind N workers, expect two bands: "
        "one long wait, then N-1 instant ones.",
        "s",
        rate("latency_seconds_bucket", "le"),
    )


def data():
    yield lines(
        "Element size",
        "The serialized size of an element. Estimated from buckets that double.",
        "bytes",
        *quantiles("element_size_bytes"),
        width=12,
    )
    yield heat(
        "Size heatmap",
        "Elements per second at each size. Choose one tag.",
        "bytes",
        rate("element_size_bytes_bucket", "le"),
    )
    groups = "group_rows_total"
    yield lines(
        "Mix of groups",
        "Each group's share of a stage's rows, for stages wrapped with by=.",
        "percentunit",
        (
            f"{rate(groups, 'tag, group')} / on (pipeline, tag) group_left {rate(groups)}",
            "{{tag}} {{group}}",
        ),
        stacked=True,
    )
    yield lines(
        "Buffers",
        "How full a prefetch queue is when its consumer comes. Near 0, the producer can't keep "
        "up; near 100%, the consumer is the limit.",
        "percentunit",
        (
            f"{rate('buffer_found_elements_total')} / {rate('buffer_room_elements_total')}",
            "{{tag}}",
        ),
    )
    yield (
        lines(
            "Faults",
            "Per second: NaN and Inf values, exceptions, and elements of unknown size.",
            "cps",
            (rate("nonfinite_values_total", "tag, kind") + " > 0", "{{tag}} {{kind}}"),
            (rate("errors_total") + " > 0", "{{tag}} errors"),
            (rate("unsized_elements_total") + " > 0", "{{tag}} unsized"),
        )
        .draw_style("points")
        .no_value("none")
    )


def fields():
    where, by, legend = f'{STAGE}, field=~"$field"', "tag, field", "{{tag}} {{field}}"
    yield lines(
        "Problems",
        "How often each kind of problem has shown since its process began. `pipestats report PID` "
        "names the field and the first element.",
        "short",
        (f"sum by (pipeline, kind, tag) (pipestats_problems{{{STAGE}}})", "{{tag}} {{kind}}"),
        width=12,
    ).no_value("none")
    missing, values = (rate(f"field_{n}_total", by, where) for n in ("missing_values", "values"))
    yield lines(
        "Missing values",
        "The share of a field's values that are null or NaN, for stages wrapped with fields=True. "
        "Steady gaps are normal; look for a step.",
        "percentunit",
        (f"topk({MOST_LINES}, {missing} / {values} > 0)", legend),
        width=12,
    ).no_value("none")
    yield lines(
        "Field means",
        "Of the finite values since each process began, averaged over processes. Choose one field.",
        "short",
        (f"avg by (pipeline, {by}) (pipestats_field_mean{{{where}}})", legend),
        width=12,
        signed=True,
    )
    yield lines(
        "Field extremes",
        "The least and greatest finite values since the processes began. Choose one field.",
        "short",
        *[
            (f"{end} by (pipeline, {by}) (pipestats_field_{end}{{{where}}})", f"{legend} {end}")
            for end in ("min", "max")
        ],
        width=12,
        signed=True,
    )


def ranks():
    yield lines(
        "Wait by rank",
        "The share of its time that each process's loop waits for data. Ranks that train together "
        "step alike, so the straggler is the one that waits more than the others.",
        "percentunit",
        (f"max by ({WHO}) (pipestats_loop_wait_ratio{{{PROCESS}}})", WHO_LEGEND),
    )
    yield lines(
        "Steps by rank",
        "Steps per second of each process's Run.",
        "cps",
        (rate("steps_total", "job, instance, rank, mode", PROCESS), WHO_LEGEND + " {{mode}}"),
    )
    yield lines(
        "Live workers",
        "Worker processes that record. A DataLoader's end with each epoch, unless persistent.",
        "short",
        (f"max by ({WHO}) (pipestats_live_workers{{{PROCESS}}})", WHO_LEGEND),
    )


def run():
    yield lines(
        "Logged values",
        "The latest values given to run.log(), averaged over ranks. A gap is a NaN.",
        "short",
        (
            f"avg by (job, pipeline, mode, name) (pipestats_logged_value{{{PROCESS}}})",
            "{{job}} {{pipeline}} {{mode}} {{name}}",
        ),
        width=12,
        signed=True,
    )
    yield lines(
        "Monitor events",
        "How often each monitor has fired since its process began.",
        "short",
        (
            f"sum by (pipeline, monitor, event) (pipestats_monitor_events_total{{{PROCESS}}})",
            "{{monitor}} {{event}}",
        ),
        width=12,
    )


def build():
    board = (
        dashboard.Dashboard("pipestats")
        .uid("pipestats")
        .description("Which data pipeline is slow, stuck or feeding NaN, and in which stage.")
        .tags(["pipestats"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(label_variable("job", "pipestats_running"))
        .with_variable(label_variable("pipeline", 'pipestats_running{job=~"$job"}'))
        .with_variable(label_variable("instance", f"pipestats_running{{{PIPELINE}}}"))
        .with_variable(label_variable("tag", f"pipestats_elements_total{{{PROCESS}}}"))
        .with_variable(label_variable("field", f"pipestats_field_values_total{{{STAGE}}}"))
    )
    ids = itertools.count(1)
    for section in (overview, throughput, time, data, fields, ranks, run):
        if section is not overview:
            board.with_row(dashboard.Row(section.__name__.capitalize()).id(next(ids)))
        for panel in section():
            board.with_panel(panel.id(next(ids)))
    return board.build()


if __name__ == "__main__":
    print(json.dumps(build(), cls=JSONEncoder, indent=2, sort_keys=True))
