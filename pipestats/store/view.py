"""The part of a store that a snapshot shows. Every count stays in its file all the same."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pipestats.disk import directory
from pipestats.stats import Snapshot
from pipestats.store.assembly import assemble
from pipestats.store.membership import Membership
from pipestats.store.parse import Contents, Tags

_SAVED = "view-"  # With a pid, it names the file that holds that process's latest view.


@dataclass(frozen=True)
class View:
    """Which of a store's files and sources count. By default, all of the program's do."""

    start: float | None = None
    hidden: frozenset[str] = frozenset()  # the tokens of files that are left out
    # Live workers' files (by token) and remote sources (by number) count from these snapshots on.
    since: Mapping[str | int, Snapshot] = field(default_factory=dict)
    own_rank: bool = False  # A job's other ranks are left out.
    whole_job: bool = False  # The other programs in a job that `pipestats run` made count too.

    def save(self, folder: str, tokens: set[str]) -> None:
        """Write what it says of these files."""
        since = {key: one.to_json() for key, one in self.since.items() if key in tokens}
        path = os.path.join(folder, f"{_SAVED}{os.getpid()}")
        with contextlib.suppress(OSError), open(path, "w") as file:
            json.dump([self.start, sorted(self.hidden & tokens), since], file)

    @classmethod
    def saved(cls, folder: str) -> View:
        """The views that processes have saved, as one."""
        views = []
        for pid in directory.marks(folder, _SAVED):
            path = os.path.join(folder, _SAVED + pid)
            with contextlib.suppress(OSError, ValueError), open(path) as file:
                start, hidden, texts = json.load(file)
                since = {key: Snapshot.from_json(text) for key, text in texts.items()}
                views.append(cls(start, frozenset(hidden), since))
        views.sort(key=lambda view: view.start or 0)
        return cls(
            views[-1].start if views else None,
            frozenset(token for view in views for token in view.hidden),
            {key: one for view in views for key, one in view.since.items()},
        )

    def snapshot(
        self,
        member: Membership,
        files: list[Contents],
        others: Sequence[Snapshot],
        start: float,
        tags: Tags,
    ) -> Snapshot:
        start = self.start or start
        files = files if self.whole_job else member.of_this_program(files)
        files = member.of_this_rank(files) if self.own_rank else files
        files = [file for file in files if file.token not in self.hidden]
        whole = assemble([file for file in files if file.token not in self.since], start, tags)
        parts: dict[str | int, Snapshot] = dict(enumerate(others))
        parts.update({a.token: assemble([a], start, tags) for a in files if a.token in self.since})
        later = [_news(part, self.since.get(key), start) for key, part in parts.items()]
        return Snapshot.merged([whole, *later]) if later else whole


def _news(now: Snapshot, then: Snapshot | None, start: float) -> Snapshot:
    """What has changed, without the stages that have done nothing since."""
    if then is None:
        return now
    window = now - replace(then, _stages={tag: then[tag] for tag in then if tag in now}, end=start)
    busy = {call.tag for call in window.in_flight}
    stages = {tag: s for tag, s in window.items() if s.elements or s.errors or tag in busy}
    return replace(window, _stages=stages, program=window.program if stages else Snapshot().program)
