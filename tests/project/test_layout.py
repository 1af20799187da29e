import ast
import tomllib
from pathlib import Path

import flashevolve

ROOT = Path(__file__).parents[2]
FOLDERS = {
    "flashevolve": "flashevolve",
    "policies": "flashevolve.policies",
    "adapters": "flashevolve.adapters",
}


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join([package, *file.parent.relative_to(ROOT / folder).parts])
        for folder, package in FOLDERS.items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert found == set(listed)


def imports_of(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None)
                yield from (f"{module}.{a.name}" if module else a.name for a in node.names)


def test_imports_point_from_adapters_to_policies_to_the_core():
    outer = ("flashevolve.policies", "flashevolve.adapters")
    assert [name for name in imports_of("flashevolve") if name.startswith(outer)] == []
    assert [name for name in imports_of("policies") if name.startswith(outer[1])] == []


def test_every_public_name_loads():
    assert [getattr(flashevolve, name).__name__ for name in flashevolve.__all__] == (
        flashevolve.__all__
    )
