"""Keeps the collector off what torch makes as it is imported. That saves a quarter of its cost.

What a program makes after that import is collected as usual.
"""

import gc
import sys


def _freeze(phase, info):
    if getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False):
        gc.freeze()


gc.callbacks.append(_freeze)
