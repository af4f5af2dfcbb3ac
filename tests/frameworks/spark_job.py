"""The driver that test_spark.py runs. Each Python worker has a temporary directory of its own."""

import contextlib
import io
import math
import os
import signal
import sys
import tempfile
from pathlib import Path

from pyspark import TaskContext
from pyspark.sql import SparkSession
from pyspark.sql.functions import udf

import pipestats as ps
from pipestats.disk import directory
from pipestats.integrations.spark import collect
from tests.frameworks import ray_stages as stages
from tests.frameworks.programs import documented
from tests.frameworks.scenarios import count, play, scenario

own = ps.InMemoryAggregator("own")

# The daemon forks each worker, and this gives it a directory.
APART = """
import os, sys, tempfile
base = os.environ["TMPDIR"]
os.register_at_fork(after_in_child=lambda: os.environ.update(TMPDIR=tempfile.mkdtemp(dir=base)))
if os.environ.get("BARE"):
    sys.modules["pipestats"] = None
"""


def session():
    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.local.dir": tempfile.mkdtemp(),
        "spark.sql.execution.arrow.maxRecordsPerBatch": "10",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    return SparkSession.builder.master("local[2,2]").config(map=settings).getOrCreate()


def each(spark, function, tasks=2):
    return spark.sparkContext.parallelize(range(tasks), tasks).map(function).collect()


def inside(tag, elements):
    return lambda _: sum(ps.watch(range(elements), tag))


def doubled(batches):
    for batch in ps.watch(batches, "batches"):
        yield batch * 2


@scenario
def not_collected(spark):
    def task(_):
        import warnings

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import pipestats

            return sum(pipestats.watch(range(3), "early")), [str(w.message) for w in caught]

    return each(spark, task, 1)[0], count("early")


@scenario
def in_pandas(spark):
    collect(spark)
    collect(spark)
    rows = spark.range(0, 100, 1, 4).mapInPandas(doubled, "id long").collect()
    stage = ps.snapshot()["batches"]
    return [row.id for row in rows] == list(range(0, 200, 2)), stage.elements, stage.rows


@scenario
def warned(spark):
    each(spark, lambda _: sum(ps.watch(range(3), "warned", rows=lambda n: 1 // 0)), 1)
    return count("warned"), count("warned")


@scenario
def at_once(spark):
    square, counts = ps.stage(lambda x: x * x, "square"), []
    for _ in range(3):
        assert each(spark, square, 4) == [0, 1, 4, 9]
        counts.append(count("square"))
    return counts, len(directory.files(ps.default_aggregator()._store.path))


@scenario
def module(spark):
    each(spark, lambda _: stages.uses_a_stage(2), 6)
    counts = [count("module")]
    rows = spark.range(0, 5, 1, 2).select(udf(stages.double_plus_one, "long")("id")).collect()
    return [row[0] for row in rows], [*counts, count("module")]


@scenario
def explicit(spark):
    collect(spark, own)
    each(spark, ps.stage(stages.plain, "plain", aggregator=own), 3)
    each(spark, lambda _: sum(ps.watch(range(3), "sent", aggregator=own)))
    counts = {tag: stage.elements for tag, stage in own.snapshot().items()}
    return counts, count("plain"), len(directory.files(own._store.path))


@scenario
def findings(spark):
    data = [1.0, 2.0, math.nan]
    each(spark, lambda _: len(list(ps.watch(data, "scan", on_nonfinite="count", fields=True))))
    report = ps.report()
    return report.nonfinite_origin.index, report.snapshot["scan"].fields[""].count


def fails_once(tag, end):
    def task(_):
        sum(ps.watch(range(5), tag))
        return "done" if TaskContext.get().attemptNumber() else end()

    return task


@scenario
def retried(spark):
    return each(spark, fails_once("retried", lambda: 1 / 0), 1), count("retried")


@scenario
def killed(spark):
    task = fails_once("killed", lambda: os.kill(os.getpid(), signal.SIGKILL))
    return each(spark, task, 1), count("killed"), count("square")


@scenario
def in_the_manual(spark):
    """The manual's program gets this session, and so starts no other JVM."""
    setting = "spark.sql.execution.arrow.maxRecordsPerBatch"
    spark.conf.unset(setting)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(documented("many-hosts.md")["Spark"], {"__name__": "__main__"})
    return output.getvalue()


@scenario
def reset(spark):
    ps.reset()
    empty = list(ps.snapshot())
    each(spark, inside("killed", 2))
    return empty, {tag: stage.elements for tag, stage in ps.snapshot().items()}


@scenario
def limited(spark):
    rows = spark.range(0, 10**7, 1, 1).mapInPandas(doubled, "id long").take(3)
    each(spark, inside("after", 1))
    report = ps.report()
    return len(rows), [str(one) for one in (*report.stalls, *report.problems)]


@scenario
def lacks_pipestats(spark):
    spark.sparkContext.environment["BARE"] = "1"
    plain = each(spark, lambda x: x + 1)
    try:
        each(spark, ps.stage(abs, "bare"), 1)
    except Exception as error:
        return plain, next(line for line in str(error).splitlines() if "NotFoundError" in line)


@scenario
def stopped(spark):
    spark.stop()
    counts = [count("killed")]
    try:
        collect(spark)
    except RuntimeError as error:
        refusal = str(error)
    second = session()
    collect(second)
    each(second, inside("killed", 3))
    each(second, ps.stage(abs, "killed"))
    second.stop()
    return [*counts, count("killed")], refusal


if __name__ == "__main__":
    Path("sitecustomize.py").write_text(APART)
    os.environ.update(PYSPARK_PYTHON=sys.executable)
    play(session())
