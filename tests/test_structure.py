"""The shape of the source. import-linter checks the order of the folders, and that no import goes in a circle."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from lahar.graphs.cache import disk, versioned
from tests.answers import ROOT

pytestmark = pytest.mark.no_device

SOURCE = [path for top in ("api", "graphs", "scheduler", "shaders", "workers") for path in (ROOT / top).rglob("*.py")]
STANDARD = {"_asdict", "_fields", "_replace", "_exit"}
"""Public names of the standard library that look private."""
OVER_PYTORCH = {"aten", "_torch"}
"""The folders that work with PyTorch, where most of what a back end needs has a private name."""
PYTORCHS = ("aten.", "prims.", "torch.")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in STANDARD


def trespasses(sources):
    """Each private name that a file imports, and each private attribute that nothing in its folder defines."""
    defined, used, found = defaultdict(set), [], []
    for path, text in sources.items():
        for node in ast.walk(ast.parse(text)):
            match node:
                case ast.ImportFrom(module=str(module), names=names) if module.startswith("lahar"):
                    found += [f"{path.name}: {x.name}" for x in names if is_private(x.name)]
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.AnnAssign(ast.Name(name)):
                    defined[path.parent].add(name)
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    defined[path.parent].add(name)
                case ast.Attribute(attr=name) if is_private(name) and not ast.unparse(node).startswith(PYTORCHS):
                    used.append((path, name))
    ours = set().union(*defined.values())
    used = [(path, name) for path, name in used if name in ours or OVER_PYTORCH.isdisjoint(path.parts)]
    return found + [f"{path.name}: {name}" for path, name in used if name not in defined[path.parent]]


def test_no_file_reaches_into_another_folders_private_names():
    assert trespasses({path: path.read_text(encoding="utf-8") for path in SOURCE}) == []
    canary = {Path("a/x.py"): "def _f(): ...", Path("b/y.py"): "from lahar.a.x import _f\nmodel._f()"}
    assert trespasses(canary) == ["y.py: _f", "y.py: _f"]


def test_a_folder_has_few_files():
    counts = Counter(path.parent for path in SOURCE if path.name != "__init__.py")
    assert [folder.name for folder, count in counts.items() if count > 15] == ["operators"]


def test_the_caches_keys_cover_all_the_source_that_can_decide_a_kernel_or_a_program():
    files = sorted(x for x in SOURCE if x.relative_to(ROOT).parts[0] != "api")
    assert versioned.VERSION.startswith(disk.digest(*(disk.digest(x.read_bytes()) for x in files)).hex())
