"""Makes a module answer to the name `onnxruntime`, both on import and in the list of installed packages."""

import os
import sys
from collections.abc import Iterator
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType

NAME = "onnxruntime"


class _Package(Distribution, DistributionFinder):
    def __init__(self, version: str) -> None:
        self._version = version

    def read_text(self, filename: str) -> str | None:
        return {"METADATA": f"Name: {NAME}\nVersion: {self._version}\n", "top_level.txt": NAME}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path

    def find_spec(self, *arguments: object) -> None:
        """Importing needs no finder, since the module is there already."""

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        if context is None or context.name in (None, NAME):
            yield self


def stand_in(module: ModuleType) -> None:
    """Its submodules take the second name too, so that each exists once and has one set of exception classes."""
    for name in [name for name in sys.modules if name.partition(".")[0] == NAME]:
        del sys.modules[name]
    own = {name: x for name, x in sys.modules.items() if f"{name}.".startswith(f"{module.__name__}.")}
    sys.modules.update({NAME + name.removeprefix(module.__name__): x for name, x in own.items()})
    sys.meta_path[:] = [_Package(module.__version__), *(x for x in sys.meta_path if not isinstance(x, _Package))]
