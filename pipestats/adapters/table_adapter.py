"""An adapter that only lists a library's readers and writers of tables.

Only methods and functions are replaced, so the program and native code get the library's own
objects. Only the user's calls are measured, and not those that a library makes for itself.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from types import FrameType, FunctionType, ModuleType
from typing import Any

from pipestats.adapters import naming
from pipestats.adapters.base import Adapter
from pipestats.notices import pass_signal, private_api

Names = tuple[tuple[str, str], ...]  # Each is a module, and a function or `Class.method` in it.

_ROLES = "openers", "readers", "generators", "writers", "saves"
_PASS_ON = "more_itertools", "rich", "toolz", "tqdm"  # These read on their caller's behalf.
# These are libraries also where they lie outside site-packages, as after `pip install --target`.
_LIBRARIES = "dask", "datasets", "pandas", "polars", "pyarrow", "pyspark", "ray"
_UNCOUNTED = "<importlib._bootstrap>"  # `warnings` skips a frame whose file has both these words.
_TABLES = "pipestats.adapters.tables"


class TableAdapter(Adapter):
    library: str
    openers: Names = ()  # constructors of objects that are given a file, and don't keep its name
    readers: Names = ()  # methods that return a reader's next batch
    generators: Names = ()  # functions that may return a generator of batches
    writers: Names = ()  # methods that give a writer its next batch
    saves: Names = ()  # functions that write a whole table
    finds_user = False  # whether it points a warning at the first frame outside its own folder

    def __init__(self) -> None:
        super().__init__()
        self._listed = [(role, *one) for role in _ROLES for one in getattr(self, role)]
        self.modules = tuple(dict.fromkeys(module for _, module, _ in self._listed))

    def reader_name(self, reader: Any) -> str:
        """The reader's tag."""
        raise NotImplementedError

    def file_of(self, source: Any) -> object:
        """The path of the file that a reader reads, or an object whose method makes a generator."""
        return None

    def patch(self, module: ModuleType) -> None:
        for role, home, path in self._listed:
            if home == module.__name__:
                with private_api(self.library, f"{path} isn't measured: use watch() or span()"):
                    self._patch(role, module, *path.rpartition(".")[::2])

    def _patch(self, role: str, module: ModuleType, cls: str, name: str) -> None:
        function = getattr(getattr(module, cls) if cls else module, name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            if (manager := self._measuring(role, name, args, kwargs)) is None:
                return function(*args, **kwargs)
            with manager as took:
                return took(function(*args, **kwargs))

        # Pickle refuses a function that is no longer where it was defined.
        if cls:
            owners: Any = [base for base in getattr(module, cls).__mro__ if name in vars(base)][:1]
        else:
            owners = {module, sys.modules[function.__module__]}
        replacement = functools.wraps(function)(self.disguised(patched))
        for owner in owners:
            self.replace(owner, name, replacement)

    def disguised(self, function: Any) -> Any:
        """Our function, as if it lay in the library's folder.

        A warning must still point at the user's line. Where the library gives a fixed `stacklevel`,
        the file gets a name that `warnings` doesn't count.
        """
        folder = os.path.dirname(sys.modules[self.library].__file__ or "")
        name = ("" if self.finds_user else _UNCOUNTED) + naming.DISGUISE
        code = function.__code__.replace(co_filename=os.path.join(folder, name))
        return FunctionType(code, function.__globals__, closure=function.__closure__)

    def _measuring(self, role: str, name: str, args: Any, kwargs: Any) -> Any:
        """The context manager that measures this call, or None."""
        try:
            if not self.options:  # The program has kept the function from an `auto` block.
                return None
            user = _user(sys._getframe(1).f_back)
            if user or (role == "readers" and _TABLES in sys.modules):
                return getattr(_tables(), role)(self, name, user, args, kwargs)
        except Exception as error:
            pass_signal(error)
        return None

    def uninstall(self) -> None:
        if self.options and _TABLES in sys.modules:
            sys.modules[_TABLES].forget()
        super().uninstall()


@functools.cache
def _tables() -> ModuleType:
    """Most programs never need it."""
    return importlib.import_module(_TABLES)


def _user(frame: FrameType | None) -> FrameType | None:
    """The user's frame that made a call, unless a library made it for itself."""
    while frame:
        is_users = _is_users(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)
        if is_users is not None:
            return frame if is_users else None
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def _is_users(module: str, file: str) -> bool | None:
    """It is None for code that only passes a call on."""
    package = module.partition(".")[0]
    return None if package in _PASS_ON else package not in _LIBRARIES and naming.is_users_file(file)
