"""Every Python under `pipestats run` imports this as it starts, since it is first on PYTHONPATH.

It imports pipestats when the program imports a library that has an adapter, and not before. The
Python may be of any version, and may lack pipestats.
"""

import os
import sys

TYPE_CHECKING = False  # Importing typing would take longer than all the rest.
if TYPE_CHECKING:
    from typing import Any


class _Trigger:
    def __init__(self, names: "list[str]") -> None:
        self._names, self._asking = names, False

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        if name not in self._names or self._asking or "pipestats" in sys.modules:
            return None
        self._asking = True
        try:
            spec = _find(name)
        finally:
            self._asking = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    """It imports pipestats. A finder can't, since it runs under a lock that all imports need."""

    def __init__(self, loader: "Any") -> None:
        self._own = self._next = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._own, name)

    def create_module(self, spec: "Any") -> "Any":
        if _trigger in sys.meta_path:
            sys.meta_path.remove(_trigger)
            try:
                __import__("pipestats")  # It installs the adapters, which have finders too.
                self._next = _find(spec.name).loader
            except Exception:
                self._next = self._own
        return self._next.create_module(spec)

    def exec_module(self, module: "Any") -> None:
        if module.__spec__.loader is self:
            module.__loader__ = module.__spec__.loader = self._own
        self._next.exec_module(module)


def _find(name: str) -> "Any":
    import importlib.util

    return None if name in sys.modules else importlib.util.find_spec(name)


_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]
_trigger = _Trigger(os.environ.get("_PIPESTATS_MODULES", "").split())
sys.meta_path.insert(0, _trigger)

# Without another `sitecustomize`, this raises the error that Python expects and ignores.
_self = sys.modules.pop(__name__)
__import__("sitecustomize")
