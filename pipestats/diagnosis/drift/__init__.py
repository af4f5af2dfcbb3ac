"""How the data differs between two runs, judged by the size of each effect."""

from pipestats.diagnosis.drift.changes import Change, changes, comparable

__all__ = ["Change", "changes", "comparable"]
