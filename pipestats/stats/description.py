"""What a tag that an adapter gave out stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pipestats.stats.sections import Section


@dataclass(frozen=True)
class Description(Section, name="description"):
    """Each part is empty where it isn't known. A later one replaces it, but notes add up."""

    what: str = ""  # such as "Images of 5,000 samples"
    source: str = ""  # the variable that holds it, or the function that returned it
    place: str = ""  # where it was made, such as "train.py:12"
    purpose: str = ""  # "training", "validation" or "test"
    note: str = ""  # lines of whole sentences, such as why it isn't measured in full

    @classmethod
    def merged(cls, parts: Sequence[Description]) -> Description:
        latest = {name: text for part in parts for name, text in vars(part).items() if text}
        notes = dict.fromkeys(line for part in parts for line in part.note.splitlines())
        return cls(**latest | {"note": "\n".join(notes)})

    def __str__(self) -> str:
        if not self.source:
            return self.what + (f" ({self.place})" if self.what and self.place else "")
        details = ", ".join(filter(None, (self.purpose, self.place)))
        return self.source + (details and f" ({details})") + (self.what and f": {self.what}")


@dataclass(frozen=True)
class LoopLines(Section, name="loop"):
    """The lines of the loop whose body the stage is. Only a stack tells whether it was left."""

    file: str = ""
    first: int = 0
    last: int = 0

    @classmethod
    def merged(cls, parts: Sequence[LoopLines]) -> LoopLines:
        return parts[-1] if parts else cls()

    def has(self, file: str, line: int) -> bool:
        """Whether code there is in a turn. The first line may be starting the loop anew."""
        return file == self.file and (self.first < line <= self.last or line == self.last)
