"""Says that nothing is measured, early enough to stop a long job."""

from __future__ import annotations

import contextlib
import sys
import textwrap
import threading
from collections.abc import Iterator

from pipestats.disk import directory

SECONDS = 30.0  # Most programs have imported their libraries and begun to read by then.
_SAID = "said-nothing"
_KNOWN = (
    "It sees torch DataLoaders, torchdata.nodes, Hugging Face streams, webdataset, Grain, tf.data, "
    "and Arrow's and pandas' readers of batches, in any Python that has pipestats. Wrap any other "
    "iterable with pipestats.watch()."
)


def at_end(folder: str) -> list[str]:
    """The lines that take the report's place, unless they have been said already."""
    return [] if directory.marks(folder, _SAID) else _lines("nothing was measured.")


@contextlib.contextmanager
def said_early(folder: str) -> Iterator[None]:
    """Only for the supervisor, where a thread can't change the program's forks or its exit."""
    timer = threading.Timer(SECONDS, _say, [folder])
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # The user may have no thread left.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _say(folder: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        measures = directory.files(folder) or directory.marks(folder, directory.REMOTE)
        if sys.stderr and not measures and directory.mark(folder, _SAID):
            news = f"nothing has been measured in {SECONDS:g} s. The program may still be starting."
            print(*_lines(news), sep="\n", file=sys.stderr, flush=True)


def _lines(news: str) -> list[str]:
    return textwrap.wrap(f"pipestats: {news} {_KNOWN}", 80, subsequent_indent="  ")
