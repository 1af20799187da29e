"""The tree's rules. Every import counts: those inside functions and for type checkers too."""

import ast
import functools
import graphlib
import importlib.util
from pathlib import Path

import flashevolve

ROOT = Path(__file__).parents[2]
FOLDERS = {"flashevolve": (), "policies": ("policies",), "adapters": ("adapters",)}

# Each part, with the parts that it may import. It may also import whatever they may.
CORE = {
    "base": [],
    "_util": ["base"],
    "vocabulary": ["_util"],
    "ledger": ["vocabulary"],
    "log": ["vocabulary"],
    "usercode": ["vocabulary"],
    "models": ["usercode"],
    "history": ["ledger", "log"],
    "runtime": ["history", "models"],
    "policies": ["log"],
    "rows": ["runtime"],
    "metrics": ["rows"],
    "data": ["metrics"],
    "tasks": ["metrics"],
    "algorithm": ["tasks"],
    "scoring": ["algorithm"],
    "search": ["scoring", "policies"],
    "shrink": ["search", "data"],
    "testing": ["scoring"],
    "report": ["scoring"],
    "cli": ["report", "testing", "data", "__init__"],
    "__init__": ["scoring"],
    "__main__": ["cli"],
}
BASE = ("errors", "values")

# Each adapter, with the others that it may import.
ADAPTERS = {
    "sandbox": [],
    "executors": [],
    "models": ["sandbox"],
    "evaluation": [],
    "gepa": ["sandbox", "models", "evaluation"],
    "ace": ["sandbox"],
    "meta_harness": ["sandbox"],
    "dspy": ["gepa", "models"],
    "evolve": ["gepa", "sandbox", "models", "evaluation"],
}


@functools.cache
def imports():
    """Map each module to those that it imports, all named without `flashevolve.`."""
    files = {}
    for folder, prefix in FOLDERS.items():
        for file in (ROOT / folder).rglob("*.py"):
            *package, name = *prefix, *file.relative_to(ROOT / folder).with_suffix("").parts
            module = ".".join(package if name == "__init__" and package else [*package, name])
            files[module] = file, ".".join(["flashevolve", *package])
    graph = {}
    for module, (file, package) in files.items():
        found = (_module_of(name, files) for name in _imported_by(file, package))
        graph[module] = set(found) - {None, module}
    return graph


def _imported_by(file, package):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _module_of(name, modules):
    top, *parts = name.split(".")
    prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return (
        next(filter(modules.__contains__, prefixes), "__init__") if top == "flashevolve" else None
    )


def part_of(module):
    top = module.partition(".")[0]
    if top in CORE or (ROOT / "flashevolve" / top).is_dir() or top == "adapters":
        return top
    return "base" if top in BASE else "vocabulary"


def below(part):
    return {part}.union(*map(below, CORE[part]))


def edges(*, adapters):
    for module, targets in sorted(imports().items()):
        if module.startswith("adapters.") == adapters and module != "adapters":
            yield from ((module, target) for target in sorted(targets))


def test_the_core_imports_only_from_earlier_parts():
    wrong = [(a, b) for a, b in edges(adapters=False) if part_of(b) not in below(part_of(a))]
    assert wrong == []


def test_adapters_import_only_the_adapters_below_them():
    def allowed(module, target):
        own = module.split(".")[1]
        if target == "adapters.commands" or not target.startswith("adapters."):
            return True
        return target.split(".")[1] in (own, *ADAPTERS[own])

    assert [edge for edge in edges(adapters=True) if not allowed(*edge)] == []


def test_only_commands_import_the_command_line():
    users = {a for a, b in edges(adapters=True) if part_of(b) == "cli"}
    assert [module for module in users if "command" not in module] == []


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(imports()).prepare()  # its CycleError names the loop


def test_every_public_name_loads():
    names = [name for name in flashevolve.__all__ if name != "Opening"]
    assert [getattr(flashevolve, name).__name__ for name in names] == names
    assert flashevolve.Opening is flashevolve.AdmissionContext
