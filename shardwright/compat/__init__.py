"""Keeps the imports of earlier releases' builders working, since users have copied those files.

Nothing else in the project uses the old names.
"""

import importlib
import importlib.machinery
import sys
import types
from typing import Any

# For each module that is gone, the module that now has its names.
_MOVED = {
    "shardwright.sources.audio_folder": "shardwright.compat.sources",
    "shardwright.sources.image_folder": "shardwright.compat.sources",
    "shardwright.sources.librilight": "shardwright.compat.sources",
    "shardwright.sources.librispeech": "shardwright.compat.sources",
    "shardwright.sources.video_layouts": "shardwright.sources.video.layouts",
    "shardwright.tables": "shardwright.sources.table.options",
    "shardwright.tables.options": "shardwright.sources.table.options",
}


class AliasImporter:
    """An import hook that makes each old module, with the public names of its successor."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        loader: Any = self
        is_moved = name in _MOVED
        return importlib.machinery.ModuleSpec(name, loader, is_package=True) if is_moved else None

    def create_module(self, spec: Any) -> None:
        """Leaves it to Python to make an empty module."""

    def exec_module(self, module: types.ModuleType) -> None:
        names = vars(importlib.import_module(_MOVED[module.__name__]))
        vars(module).update({name: value for name, value in names.items() if name[0] != "_"})


def install() -> None:
    sys.meta_path.append(AliasImporter())
