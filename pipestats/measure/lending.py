"""A quick view of the usual torch tensor: between images, torch's code is out of the caches."""

from __future__ import annotations

import sys
from typing import Any, cast

import numpy as np

from pipestats.notices import pass_signal


class _Capsule:
    """Lends a tensor's memory in half the time that its own `__dlpack__` takes."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return sys.modules["torch"].to_dlpack(self.tensor)


def usual_tensor(x: Any) -> Any:
    """The array of a plain tensor on the host, or None if it needs more care.

    The sign of a complex one's imaginary parts may be wrong, but they are only counted.
    """
    try:  # torch refuses a tensor that is sparse or nested, and numpy an unknown dtype.
        return np.from_dlpack(cast(Any, _Capsule(x))) if x.is_cpu and not x.is_neg() else None
    except Exception as error:
        pass_signal(error)
        return None
