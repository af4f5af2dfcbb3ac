"""A sample's name where `key=` gives none: its file, or the key that its library gave it."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Callable
from typing import Any

from pipestats.hooks import ask
from pipestats.notices import pass_signal
from pipestats.wrap.wrapper import innermost

KeyFinder = Callable[[Any], str | None]  # from a dataset's index

_LISTS_FILES = re.compile("(path|(?<!pro)file|file_?name|fname)s?(_?list)?$", re.IGNORECASE)
_REORDERS = re.compile("ind(ex|ices)|idx|order|perm", re.IGNORECASE)
_SUFFIX = re.compile(r"[^\n]{1,990}\.(\w{1,8})")
# A text may end in a dot and a word too, and an element's contents must never be shown.
# fmt: off
_FILE_SUFFIXES = frozenset({
    "arrow", "avi", "bin", "bmp", "bz2", "csv", "dcm", "dta", "flac", "gif", "gz", "h5", "hdf5",
    "jpeg", "jpg", "json", "jsonl", "mat", "mkv", "mov", "mp3", "mp4", "nii", "npy", "npz", "ogg",
    "parquet", "pdf", "pkl", "ply", "png", "ppm", "pt", "pth", "tar", "tfrecord", "tif", "tiff",
    "tsv", "txt", "wav", "webm", "webp", "xml", "xz", "zip", "zst",
})
# fmt: on
_SEQUENCES = ("list", "tuple", "ndarray")
_PROBED = 32  # So many of a list's numbers show whether it is an order of the samples.


def path_in(value: Any, listed: bool = False) -> str | None:
    """The value as text if it is a file's path, or begins with one as `(path, label)` does.

    It is `listed` if it comes from a list that is known to hold paths.
    """
    if type(value) in (tuple, list) and value:
        value = value[0]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    match = _SUFFIX.fullmatch(value) if isinstance(value, str) else None
    if not match or not (listed or match[1].lower() in _FILE_SUFFIXES):
        return None
    # A sentence may end with a file's name.
    return str(value) if listed or len(value.split()) == 1 or os.path.isfile(value) else None


def key_in(element: Any) -> str | None:
    return None if element is None else path_in(element) or ask("key_in", element)


def key_finder(dataset: Any) -> KeyFinder | None:
    """What gives the file at an index, if the dataset lists one for each."""
    try:
        dataset = innermost(dataset)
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
        return (lambda index: path_in(dataset[index], True)) if _has_paths(dataset) else None
    attributes, size = vars(dataset), len(dataset)
    columns = {
        name: value
        for name, value in attributes.items()
        if type(value).__name__ in (*_SEQUENCES, "Tensor", "range", "dict")
        and getattr(value, "ndim", None) != 0
        and len(value) == size
    }
    files = [
        name
        for name, value in columns.items()
        if type(value).__name__ in _SEQUENCES and _has_paths(value, bool(_LISTS_FILES.search(name)))
    ]
    # A dataset that keeps an order of its own doesn't read its files by their place in the list.
    if not files or any(_is_order(name, value) for name, value in columns.items()):
        return None
    return lambda index: path_in(attributes[files[0]][index], True)


def _has_paths(values: Any, named: bool = False) -> bool:
    return all(path_in(values[place], named) for place in (0, len(values) // 2, -1))


def _is_order(name: str, values: Any) -> bool:
    """Whether it may hold the samples' indices in another order. Labels repeat, or are small."""
    if type(values) is dict:
        return bool(_REORDERS.search(name)) and 0 in values
    first = values[:_PROBED]
    first = first.tolist() if hasattr(first, "tolist") else list(first)
    if not all(isinstance(one, numbers.Integral) for one in first):
        return False
    spread = len(set(first)) == len(first) and len(values) / 2 <= max(first) < len(values)
    return bool(_REORDERS.search(name)) or (spread and first != list(range(len(first))))
