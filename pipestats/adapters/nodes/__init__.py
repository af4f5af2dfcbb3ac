"""torchdata.nodes. The rest is imported once the program uses it."""

from __future__ import annotations

from types import ModuleType

from pipestats.adapters.base import Adapter
from pipestats.notices import private_api


class Nodes(Adapter):
    modules = ("torchdata.nodes",)

    def patch(self, module: ModuleType) -> None:
        from pipestats.adapters.nodes.pipelines import NodePipelines

        with private_api("torchdata.nodes", "it isn't measured: wrap it with watch()"):
            NodePipelines(self).install(module)
