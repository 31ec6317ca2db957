"""Imports point one way, as docs/architecture.md says."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
LEVELS = [
    {"errors", "text"},
    {"atomic", "building", "pretrained", "tasks"},
    {"ops"},
    {"models"},
    {"data"},
    {"viz", "extensions"},
    {"evaluation"},
    {"config", "training"},
    {"experiments"},
    {"prediction"},
    {"host"},
    {"benchmark", "doctor", "export", "inspection"},
    {"cli", "__main__", "__init__"},
]
LEVEL_OF = {package: level for level, packages in enumerate(LEVELS) for package in packages}


def imports(typing=True):
    """(file, its package's name, the dotted name that it imports), with those inside functions."""
    for path in sorted((ROOT / "dm3d_plugin").rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        tree = ast.parse(path.read_text(encoding="utf-8"))
        tree.body = [node for node in tree.body if typing or not ast.unparse(node).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                source = ""
                if isinstance(node, ast.ImportFrom):
                    source = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1])) + "."
                yield from (("/".join(parts[1:]), parts[1], source + alias.name) for alias in node.names)


def test_no_package_imports_one_above_it():
    ours = [(file, package, name.split(".")[1]) for file, package, name in imports() if name.startswith("dm3d_plugin.")]
    assert len(ours) > 100
    assert [(file, target) for file, package, target in ours if LEVEL_OF.get(target, 0) > LEVEL_OF[package]] == []


def test_pointcept_and_triton_are_each_imported_in_one_place():
    for library, home in ("pointcept", "host/"), ("triton", "ops/kernels/"):
        users = {file for file, _, name in imports() if name.partition(".")[0] == library}
        assert users
        assert [file for file in users if not file.startswith(home)] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count, and those for type checking alone do not."""
    found = list(imports(typing=False))
    files = {file.removesuffix("/__init__"): [] for file, _, _ in found}
    for file, _, name in found:
        package, *parts = name.split(".")
        inner_first = ("/".join(parts[:length]) for length in range(len(parts), 0, -1))
        if package == "dm3d_plugin" and (target := next((each for each in inner_first if each in files), None)):
            files[file.removesuffix("/__init__")].append(target)
    assert sum(map(len, files.values())) > 100
    TopologicalSorter(files).prepare()  # raises CycleError, which names the circle
