"""PIL images. One that has not been decoded is sized by its header, and stays undecoded."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from PIL import Image, ImageMode

from pipestats.measure.blocks import BLOCK, scan_numbers
from pipestats.measure.results import CLEAN, NonFinite, add_up
from pipestats.measure.rule import Rule, unmeasurable


def _size(image: Any) -> int:
    (width, height), mode = image.size, image.mode
    return int(((width + 7) // 8 if mode == "1" else width * _pixel_bytes(mode)) * height)


@functools.cache
def _pixel_bytes(name: str) -> int:
    mode = ImageMode.getmode(name)
    return int(len(mode.bands) * np.dtype(mode.typestr).itemsize)


def _is_decoded(image: Any) -> bool:
    state = vars(image)
    # The pixels moved from `im` to `_im` in Pillow 11. `tile` lists what is yet to be read.
    return state.get("_im", state.get("im")) is not None and not state.get("tile")


def _scan(image: Any) -> NonFinite:
    if image.mode != "F":
        return CLEAN
    if not _is_decoded(image):
        raise unmeasurable(image, "it has not been decoded")
    width, height = image.size
    rows = max(1, BLOCK // max(1, width))

    def scan(top: int) -> NonFinite:
        strip = np.asarray(image.crop((0, top, width, min(top + rows, height))))
        return scan_numbers(strip, locate=lambda at: f"[{top + at[0]}, {at[1]}]")

    return add_up([("", scan(top)) for top in range(0, height, rows)])


def _glimpse(image: Any) -> Any:
    if not _is_decoded(image):
        raise unmeasurable(image, "it has not been decoded")
    return image.size, image.resize((16, 16), Image.Resampling.NEAREST).tobytes()


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, Image.Image):
        return Rule(
            _size, _scan, _size, may_serialize=_is_decoded, to_arrow=np.asarray, glimpse=_glimpse
        )
    return None
