"""A sample's name where `key=` gives none: its file, or the key that its library gave it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from pipestats.hooks import ask
from pipestats.notices import pass_signal

KeyFinder = Callable[[Any], str | None]  # from a dataset's index

_LISTS_FILES = re.compile("path|file", re.IGNORECASE)
_REORDERS = re.compile("ind(ex|ices)|idx|order|perm", re.IGNORECASE)
_SUFFIX = re.compile(r"[^\n]{1,990}\.(\w{1,8})")
# A text may end in a dot and a word too, and an element's contents must never be shown.
# fmt: off
_FILE_SUFFIXES = frozenset({
    "arrow", "avi", "bin", "bmp", "csv", "dcm", "flac", "gif", "gz", "h5", "hdf5", "jpeg", "jpg",
    "json", "jsonl", "mat", "mkv", "mov", "mp3", "mp4", "nii", "npy", "npz", "ogg", "parquet",
    "pdf", "pkl", "ply", "png", "ppm", "pt", "pth", "tar", "tfrecord", "tif", "tiff", "txt",
    "wav", "webm", "webp", "xml", "zip",
})
# fmt: on
_SEQUENCES = ("list", "tuple", "ndarray")


def path_in(value: Any, named: bool = False) -> str | None:
    """The value as text if it is a file's path, or begins with one as `(path, label)` does."""
    if type(value) in (tuple, list) and value:
        value = value[0]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    match = _SUFFIX.fullmatch(value) if isinstance(value, str) else None
    if match and (named or (match[1].lower() in _FILE_SUFFIXES and value.count(" ") < 3)):
        return str(value)
    return None


def key_in(element: Any) -> str | None:
    return path_in(element) or ask("key_in", element)


def key_finder(dataset: Any) -> KeyFinder | None:
    """What gives the file at an index, if the dataset lists one for each."""
    try:
        if (parts := ask("parts_of", dataset)) is not None:
            return _through(parts[0], parts[1])
        return _from_list(dataset)
    except Exception as error:
        pass_signal(error)
        return None


def _through(datasets: list[Any], locate: Callable[[Any], tuple[int, Any]]) -> KeyFinder | None:
    if not any(map(key_finder, datasets[:1])):
        return None

    def find(index: Any) -> str | None:
        part, inner = locate(index)
        if part not in finders:
            finders[part] = key_finder(datasets[part])
        return (finder := finders[part]) and finder(inner)

    finders: dict[int, KeyFinder | None] = {}
    return find


def _from_list(dataset: Any) -> KeyFinder | None:
    if type(dataset).__name__ in _SEQUENCES:
        return (lambda index: path_in(dataset[index])) if path_in(dataset[0]) else None
    attributes = vars(dataset)
    lists = {n: v for n, v in attributes.items() if type(v).__name__ in _SEQUENCES and len(v)}
    named = {name: bool(_LISTS_FILES.search(name)) for name in lists}
    files = [name for name, value in lists.items() if path_in(value[0], named[name])]
    # A dataset that keeps an order of its own doesn't read its files by their place in the list.
    if not files or any(map(_REORDERS.search, lists)):
        return None
    name = next((name for name in files if len(lists[name]) == len(dataset)), None)
    return None if name is None else lambda index: path_in(attributes[name][index], named[name])
