"""The command line's grammar and help."""

from __future__ import annotations

import argparse
import math
from typing import Any

from pipestats import __version__

_EXAMPLES = """\
examples:
  pipestats run train.py --epochs 1    find what a script's DataLoaders wait for
  pipestats run torchrun ...           the same for any command, in one report
  pipestats top                        watch it from another terminal
  pipestats report 4242                see where a killed program died
  pipestats diff old.json new.json     compare two saved runs

exit codes:
  0 done, 1 --fail-below or --fail-on-data failed, 2 bad arguments or input;
  run exits as its program does"""


def _number(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def _port(text: str) -> int:
    if text.isdecimal() and int(text) < 2**16:
        return int(text)
    raise argparse.ArgumentTypeError(f"must be a port from 0 to 65535, not {text!r}")


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(
        prog="pipestats",
        description="Why a data pipeline is slow, where it is stuck, and which element was bad.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    main.add_argument("--version", action="version", version=f"pipestats {__version__}")
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, more: str, **settings: Any) -> Any:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        return commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False, **settings
        ).add_argument

    add = command(
        "run",
        "run an unchanged script or command, and report on its pipelines",
        "It follows Python children. The report goes to standard error, however the program ends.",
        usage="pipestats run [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]",
    )
    add("--save", metavar="FILE", help="save the snapshot, for report and diff")
    add("--html", metavar="FILE", help="write the report as a web page")
    add("--port", metavar="N", type=_port, help="serve Prometheus metrics on 127.0.0.1:N")
    add("--nan", action="store_true", help="scan every stage, and the loss, for NaN and Inf")
    add("--check", action="store_true", help="run every check of the data; it includes --nan")
    add("--exact", action="store_true", help="size every element, whatever that costs")
    add("--watchdog", metavar="SECONDS", type=_number, help="log a stage blocked for this long")
    add("--root", metavar="TAG", help="the loader that the verdict is about (default: the busiest)")
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    add("program", metavar="PROGRAM ARGS", nargs=argparse.REMAINDER, help="as without pipestats")

    add = command(
        "top",
        "watch running programs, live",
        "It only reads. Press q to leave. When piped, it prints one frame.",
    )
    add("pid", metavar="PID", type=int, nargs="?", help="default: all of your programs")
    add("--interval", metavar="SECONDS", type=_number, default=1.0, help="default: 1")
    add("--once", action="store_true", help="print one frame and exit")
    add("--json", action="store_true", help="print one frame as JSON and exit")

    add = command(
        "report",
        "report on saved snapshots, or on a running or killed program",
        "Without an argument, list the programs.",
    )
    add("sources", metavar="FILE|PID", nargs="*", help="several are merged; - is standard input")
    add("--html", metavar="FILE", help="write the report as a web page")
    add("--trace", metavar="FILE", help="write the latest elements as a trace for Perfetto")
    add("--save", metavar="FILE", help="save the snapshot")
    add("--root", metavar="TAG", help="the stage that the verdict is about")
    add("--aggregator", metavar="N", type=int, help="which one, if the program has several")
    add("--json", action="store_true", help="print JSON")

    add = command(
        "diff",
        "compare two saved runs, stage by stage",
        "A run's speed is the rows per second that its loop consumes.",
    )
    add("before", metavar="BEFORE", help="a snapshot from run --save or Snapshot.to_json()")
    add("after", metavar="AFTER")
    add(
        "--fail-below",
        metavar="RATIO",
        type=_number,
        help="exit with 1 if AFTER's speed is below RATIO times BEFORE's, such as 0.9",
    )
    add(
        "--fail-on-data",
        action="store_true",
        help="exit with 1 on a change in rows, schema, null shares or distributions",
    )
    add("--root", metavar="TAG", help="the stage whose speed counts (default: the loop's)")
    add("--json", action="store_true", help="print JSON")
    return main
