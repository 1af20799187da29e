"""Names a class or function for the log, and imports it again, even from a script."""

from __future__ import annotations

import ast
import contextlib
import contextvars
import functools
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from flashevolve._util.diagnostics import describe_error, logger
from flashevolve.errors import ConfigError
from flashevolve.log import upgrade

_DELETING = {"rmtree", "unlink", "rmdir", "os.remove"}
_loading = contextvars.ContextVar("loading a script", default=False)


class _StartsARun(BaseException):
    pass


def stop_if_loading() -> None:
    """Stop a file that is being loaded for its definitions from starting a run."""
    if _loading.get():
        raise _StartsARun


def name_of(thing: Any) -> str:
    module = sys.modules.get(thing.__module__)
    home = getattr(module, "__loaded_as__", thing.__module__)
    return upgrade.id_of(f"{home}:{thing.__qualname__}")


def file_of(thing: Any) -> str | None:
    """Return the file of code that is not installed."""
    file = _file(sys.modules.get(thing.__module__))
    installed = ("site-packages", "dist-packages")
    if not file or any(part in installed for part in Path(file).parts):
        return None
    package = thing.__module__.partition(".")[0]
    ours = package == "flashevolve" or file.startswith(str(Path(contextlib.__file__).parent))
    return None if ours else file


def moved_file(file: str, run_dir: Path) -> str:
    """Look for a missing file around the run folder, under as much of its old path as matches.

    Only a file of the folder's owner counts, since the folders above may be open to anyone.
    """
    with contextlib.suppress(OSError):
        if Path(file).exists():
            return file
        parts, home = Path(file).parts, run_dir.resolve()
        for start, folder in itertools.product(range(1, len(parts)), (home, *home.parents)):
            found = folder.joinpath(*parts[start:])
            if found.exists() and found.stat().st_uid == home.stat().st_uid:
                logger().warning(f"{file} has moved", cause=f"using {found}")
                return str(found)
    return file


def find(name: str, file: str | None, *, prefer_imported: bool = False) -> Any:
    """Import the class or function that a log names.

    With `prefer_imported`, a run kept as a test checks this checkout, not its own.
    """
    if ours := upgrade.class_with(name):
        return ours
    module, _, path = name.partition(":")
    try:
        if "<" in name:
            raise LookupError("it was not defined at the top level of a file")
        if prefer_imported and module != "__main__":
            with contextlib.suppress(KeyError, AttributeError):
                return functools.reduce(getattr, path.split("."), sys.modules[module])
        return functools.reduce(getattr, path.split("."), _module(module, file))
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot load {name}: {describe_error(error)}") from None


def _file(module: ModuleType | None) -> str | None:
    file = getattr(module, "__file__", None)
    return str(Path(file).absolute()) if file and not file.startswith("<") else None


def _module(name: str, file: str | None) -> ModuleType:
    loaded = sys.modules.get(name)
    if loaded and _file(loaded) == file:
        return loaded
    if file is not None and Path(file).exists():
        return _in_package(name, Path(file)) if "." in name else _script(name, file)
    if name == "__main__":
        raise LookupError(f"{file} has moved" if file else "it was not defined in a file")
    return importlib.import_module(name)


def _in_package(name: str, file: Path) -> ModuleType:
    with contextlib.suppress(IndexError):
        _search(file.parents[name.count(".") + (file.stem == "__init__")])
    return importlib.import_module(name)


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


@functools.cache
def _script(name: str, file: str) -> ModuleType:
    tree = ast.parse(Path(file).read_bytes(), file)
    if name == "__main__" and not any(map(_is_main_guard, tree.body)):
        raise ConfigError(
            f"importing {file} would run it again. Put everything but its definitions under "
            '`if __name__ == "__main__":`'
        )
    tree.body = _without_deletions(tree.body)
    spec = importlib.util.spec_from_file_location(f"_flashevolve_{len(sys.modules)}", file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(module)["__loaded_as__"] = name
    _search(Path(file).parent)  # for its own imports
    with _as_script(file):
        try:
            exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
        except* _StartsARun:  # it may come from inside a nursery
            pass
    return module


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _without_deletions(body: list[ast.stmt]) -> list[ast.stmt]:
    """Drop statements that delete files, as a script does that clears its run folder first."""
    deleting, functions = set(_DELETING), [x for x in body if isinstance(x, ast.FunctionDef)]
    while helpers := {x.name for x in functions if _calls(x, deleting)} - deleting:
        deleting |= helpers
    return [x for x in body if hasattr(x, "decorator_list") or not _calls(x, deleting)]


def _calls(node: ast.AST, names: set[str]) -> bool:
    called = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(name in names or name.rpartition(".")[2] in names for name in called)


@contextlib.contextmanager
def _as_script(file: str) -> Iterator[None]:
    """Hide our arguments from a script, and keep its output out of ours."""
    token, arguments = _loading.set(True), sys.argv
    sys.argv = [file]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.argv = arguments
        _loading.reset(token)
