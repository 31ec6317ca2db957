"""Imports point one way, as docs/architecture.md says."""

import ast
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
LEVELS = [
    {"errors", "text"},
    {"atomic", "building", "tasks"},
    {"ops"},
    {"models"},
    {"data"},
    {"viz"},
    {"evaluation"},
    {"config", "training"},
    {"experiments"},
    {"prediction"},
    {"host"},
    {"benchmark", "doctor", "export", "inspection"},
    {"cli", "__main__", "__init__"},
]
LEVEL_OF = {package: level for level, packages in enumerate(LEVELS) for package in packages}


def imports():
    """(file, its package's name, the dotted name that it imports), with those inside functions."""
    for path in sorted((ROOT / "dm3d_plugin").rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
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
