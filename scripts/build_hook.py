"""Puts the type stubs in the wheel, or beside the sources of an editable install."""

import runpy
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class StubsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, "src", "jaxops")
        # The package's __init__ imports JAX, which the build does without, and the schema needs none.
        sys.modules["jaxops"] = bare = types.ModuleType("jaxops")
        bare.__path__ = [str(package)]
        self._folder = tempfile.TemporaryDirectory()
        for name, text in runpy.run_path(str(Path(self.root, "scripts", "stubs.py")))["stubs"]().items():
            path = Path(package if version == "editable" else self._folder.name, name)
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
            if version != "editable":
                build_data["force_include"][str(path)] = f"jaxops/{name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
