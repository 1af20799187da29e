"""Imports a user's code: what a flag names, and what a log names, even if that was a script.

A file is loaded in the same way for a run and for its resume, whole and unedited. Its top level
therefore runs again, and in a script that may start the run or clear its folder. Loading ends
quietly at the first, and is refused before the second can happen.
"""

from __future__ import annotations

import ast
import contextlib
import contextvars
import functools
import glob
import importlib
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from flashevolve._util.diagnostics import describe_error, logger
from flashevolve.errors import ConfigError
from flashevolve.log import upgrade
from flashevolve.log.files import holds_a_log

_loading = contextvars.ContextVar("loading a user's file", default=False)


def import_code(location: str) -> ModuleType:
    """Import a `file.py`, or a module that is installed or in the working folder."""
    if not location.endswith(".py"):
        _search_first(Path.cwd())
        return importlib.import_module(location)
    file = Path(location).expanduser().resolve()
    return _module(file.stem.replace(".", "_"), str(file))


def name_of(thing: Any) -> str:
    """Return the name of a class or function in a log."""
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
        if "." not in name:
            return _from_source(name, file, Path(file).read_bytes())
        with contextlib.suppress(IndexError):  # the folder that holds its package
            _search_first(Path(file).parents[name.count(".") + (Path(file).stem == "__init__")])
    elif name == "__main__":
        raise LookupError(f"{file} has moved" if file else "it was not defined in a file")
    return importlib.import_module(name)


def _search_first(folder: Path) -> None:
    """Put a folder on the import path for good, since its code may import from it when called."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


@functools.cache
def _from_source(name: str, file: str, source: bytes) -> ModuleType:
    tree = ast.parse(source, file)
    if name == "__main__" and not any(map(_is_main_guard, tree.body)):
        raise ConfigError(
            f"importing {file} would run it again. Put everything but its definitions under "
            '`if __name__ == "__main__":`'
        )
    # A name of our own keeps a file such as json.py from replacing the module of that name.
    spec = importlib.util.spec_from_file_location(f"_flashevolve_{len(sys.modules)}", file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(module)["__loaded_as__"] = name
    _search_first(Path(file).parent)
    with _as_script(file):
        try:
            exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
        except* _StartsARun:  # it may come from inside a nursery
            pass
    return module


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


@contextlib.contextmanager
def _as_script(file: str) -> Iterator[None]:
    """Hide our arguments from a file's top level, and keep it from our output and from any log."""
    _watch_for_deletions()
    token, arguments = _loading.set(True), sys.argv
    sys.argv = [file]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except _DeletesARun as deletion:
        raise ConfigError(
            f"importing {file} would remove the run in {deletion}, so it was stopped. Move that "
            'step under `if __name__ == "__main__":`'
        ) from None
    finally:
        sys.argv = arguments
        _loading.reset(token)


# Neither of these is an `Exception`, so that the user's `except` clauses let it through.


class _StartsARun(BaseException):
    pass


class _DeletesARun(BaseException):
    pass


def stop_if_loading() -> None:
    """Stop a file that is being loaded for its definitions from starting a run."""
    if _loading.get():
        raise _StartsARun


@functools.cache
def _watch_for_deletions() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        for path in _removed_by(event, arguments) if _loading.get() else ():
            if isinstance(path, str | bytes | os.PathLike) and holds_a_log(Path(os.fsdecode(path))):
                raise _DeletesARun(os.fsdecode(path))

    sys.addaudithook(audit)


def _removed_by(event: str, arguments: tuple[Any, ...]) -> list[Any]:
    """Return the paths that an audited call is about to delete, move or empty."""
    match event, arguments:
        case ("shutil.rmtree" | "os.remove" | "os.rename" | "os.truncate", [path, *_]):
            return [path]
        case "open", [path, _, flags] if flags & os.O_TRUNC:
            return [path]
        case ("os.system", [command]) | ("subprocess.Popen", [_, command, *_]):
            parts = command if isinstance(command, list | tuple) else [command]
            words = re.findall(r"[^\s;&|'\"]+", " ".join(map(os.fsdecode, parts)))
            if {"rm", "mv"} & {Path(word).name for word in words}:
                return [path for word in words for path in glob.glob(word)]  # noqa: PTH207
    return []
