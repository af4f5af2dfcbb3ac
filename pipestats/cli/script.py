"""Runs a script or module in this process, as the `python` command would."""

from __future__ import annotations

import builtins
import contextlib
import os
import re
import runpy
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType, TracebackType

from pipestats.cli.files import CommandError
from pipestats.notices import private_api

_HEAD_BYTES = 256
_NOT_FOR_THIS_PYTHON = re.compile(rb"#!(?!\S*env .*python)|[^\0]*\0")  # an interpreter, or a binary

_folders: list[str] = []  # It gets the folder that the script imports from first.


def is_command(name: str) -> bool:
    """Whether the system runs it. Python runs a script, a folder with `__main__.py` or a zip."""
    if name.endswith((".py", ".pyc", ".pyz")) or os.path.isfile(os.path.join(name, "__main__.py")):
        return False
    if not os.path.isfile(name):
        return shutil.which(name) is not None
    if name.endswith(".sh") or not os.access(name, os.X_OK) or zipfile.is_zipfile(name):
        return name.endswith(".sh")
    with contextlib.suppress(OSError), open(name, "rb") as file:
        return bool(_NOT_FOR_THIS_PYTHON.match(file.read(_HEAD_BYTES)))
    return True


def prepare(argv: list[str], is_module: bool) -> Callable[[], None]:
    """Check that the program is there, and return the function that runs it."""
    name, path = argv[0], os.path.join(os.getcwd(), argv[0])
    is_archive = not is_module and os.path.isfile(path) and zipfile.is_zipfile(path)
    is_folder = not is_module and (os.path.isdir(path) or is_archive)
    source = b"" if is_module or is_folder else _read(name)

    def set_up() -> Callable[[], object]:
        # Not runpy.run_path: it takes `__main__` back while threads and exit hooks still need it.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = ["-m", *argv[1:]] if is_module else argv
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(path))
            if is_folder:
                del sys.path[0]
        if is_folder:
            sys.path.insert(0, path)
        _folders.append(sys.path[0])
        _forget_shadowed(sys.path[0])
        if is_module or is_folder:
            return partial(_module_runner(), name if is_module else "__main__", is_module)
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        return partial(exec, compile(source, path, "exec", dont_inherit=True), vars(main))

    def run() -> None:
        try:
            set_up()()
        except BaseException as error:
            if not isinstance(error, SystemExit):
                start = error.__traceback__ and error.__traceback__.tb_next
                is_ours = start and start.tb_frame.f_code is set_up.__code__  # a SyntaxError
                _start_traceback_at(None if is_ours else start)
            raise

    return run


def _module_runner() -> Callable[[str, bool], object]:
    """The function that the interpreter itself calls for `-m`, or else the nearest public one."""
    with private_api("Python", "the module doesn't stay `__main__` for its exit hooks"):
        return runpy._run_module_as_main  # type: ignore[attr-defined,no-any-return]
    return lambda name, _: runpy.run_module(name, run_name="__main__", alter_sys=True)


def _forget_shadowed(folder: str) -> None:
    """The script's own `html.py` comes first, though pipestats has imported Python's."""
    for name in {name.partition(".")[0] for name in sys.modules} - {"__main__", "pipestats"}:
        loaded = getattr(sys.modules.get(name), "__spec__", None)
        specs = loaded, PathFinder.find_spec(name, [folder])
        if len({os.path.realpath(str(s.origin)) for s in specs if s and s.has_location}) == 2:
            for inner in [inner for inner in sys.modules if inner.partition(".")[0] == name]:
                del sys.modules[inner]


@contextlib.contextmanager
def own_imports() -> Iterator[None]:
    """After the script, lets pipestats import Python's `html` though the script has its own."""
    path, folder = sys.path, _folders[0] if _folders else os.devnull
    shadows = [name for name in sys.stdlib_module_names if PathFinder.find_spec(name, [folder])]
    hidden = {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in shadows}
    sys.path = [entry for entry in path if entry != folder] if shadows else path
    try:
        yield
    finally:
        sys.path = path
        sys.modules.update(hidden)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise CommandError(f"can't read {path}: {error.strerror}") from None


def _start_traceback_at(start: TracebackType | None) -> None:
    """The exception goes on to the interpreter, which knows how to exit, without our frames."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(start), start)

    sys.excepthook = show
