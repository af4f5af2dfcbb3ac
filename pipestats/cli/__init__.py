"""The `pipestats` command."""

from __future__ import annotations

import importlib
import io
import os
import sys
from collections.abc import Sequence

from pipestats.cli.arguments import parser
from pipestats.cli.files import CommandError, say


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    # Only the chosen command is imported: `run` shares its process with the user's script.
    command = importlib.import_module(f"pipestats.cli.{arguments.command}").main
    runs_script = arguments.command == "run"  # whose streams and exceptions are its own
    if not runs_script and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code: int = command(arguments)
        if not runs_script:
            sys.stdout.flush()
    except CommandError as error:
        say(str(error))
        return 2
    except (BrokenPipeError, KeyboardInterrupt) as error:
        if runs_script:
            raise
        if isinstance(error, KeyboardInterrupt):
            return 130
        # Or Python would complain as it flushes once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code
