"""Decides which of this machine's variables and tools an agent gets.

It gets no secret unless the user names it. In place of a service's key and address it gets a token
and our endpoint. In the sandbox it sees the system and the tools on `PATH`, and cannot write to
them. Outside one, a Python environment in the project is replaced by one that only reads from it.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from flashevolve.adapters.models.http.access import from_environment, secrets_in_url
from flashevolve.adapters.sandbox.bubblewrap import Mounts, read_only
from flashevolve.adapters.sandbox.private import is_secret, private_within, texts_to_redact

URL_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"),
}
"""Clients disagree on which of these wins, so the agent gets them all."""

_KEY_VARIABLES = {
    "openai": ("OPENAI_API_KEY", "CODEX_API_KEY"),
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
}
_ONLY_IF_SET = "ANTHROPIC_AUTH_TOKEN"  # Claude Code warns if it has both
_PATHS = {"openai": "/openai/v1", "anthropic": "/anthropic"}
_OTHER_SERVICE = re.compile("CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY)")
_LEADS_TO_THE_USERS = re.compile(
    "XDG_(CONFIG|DATA|STATE|CACHE)_HOME|XDG_RUNTIME_DIR|CLAUDE_CONFIG_DIR|CODEX_HOME|OLDPWD|TE?MP"
    "|GIT_(DIR|WORK_TREE|INDEX_FILE)|SSH_AUTH_SOCK|DBUS_SESSION_BUS_ADDRESS"
)
_DEFAULTS = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",  # traces go straight to OpenAI, where the token is no key
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",  # likewise, and each new home would update
    "UV_NO_SYNC": "1",
}
_IN_HOME = {"RUSTUP_HOME": ".rustup", "PYTHONUSERBASE": ".local"}
"""Where tools look for their installations, which they would not find in a rollout's own home."""

_COPY_VARIABLE = "FLASHEVOLVE_PROJECT"
_LIBRARY_VARIABLES = (
    "PYTHONPATH", "NODE_PATH", "LD_LIBRARY_PATH", "JAVA_HOME", "RUSTUP_HOME", "SSL_CERT_FILE",
    "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS",
)  # fmt: skip
_SYSTEM = tuple(map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys", "/nix")))
_GPUS = ("nvidia*", "dri", "kfd")
_ABSOLUTE_PATH = re.compile(r"""(?<=["'])/[^"']+|(?<![\w./:~-])~?/[^\s"';:|&<>()]+""")
_SITE_PACKAGES = "lib/python*/site-packages"
_MOST_LINKS = 8


def configured_services() -> tuple[str, ...]:
    """Return the services for which this process has a key or an address.

    The agent is told of no other, since many agents choose a service by which key is set.
    """
    return tuple(
        name for name in _PATHS if from_environment(*URL_VARIABLES[name], *_KEY_VARIABLES[name])
    )


def replaced_variables(services: Sequence[str]) -> list[str]:
    return [name for each in services for name in (*URL_VARIABLES[each], *_KEY_VARIABLES[each])]


def is_withheld(name: str, value: str, *, in_file: bool = False) -> bool:
    """Say whether a variable holds a secret, or would send the agent's calls round the endpoint."""
    if name.lower().endswith("_proxy"):  # there may be no network without it
        return False
    keys = (from_environment(each) for names in _KEY_VARIABLES.values() for each in names)
    holds_a_key = any(text in value for key in keys for text in texts_to_redact(key))
    is_detour = _OTHER_SERVICE.fullmatch(name) is not None
    return holds_a_key or is_detour or is_secret(name, value, in_file=in_file)


def secret_values(more: Iterable[str] = ()) -> list[str]:
    """Return the secrets in this process's environment and in `more`, the longest first."""
    values = [*more, *(value for name, value in os.environ.items() if is_secret(name, value))]
    for names in URL_VARIABLES.values():
        values += secrets_in_url(from_environment(*names))
    texts = {text for value in values for text in texts_to_redact(value)}
    return sorted(texts, key=len, reverse=True)


def agent_variables(
    url: str, token: str, services: Sequence[str], passed: Collection[str], known: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables of a rollout. `known` are the secrets in the project's files."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name in passed or not (is_withheld(name, value) or _LEADS_TO_THE_USERS.fullmatch(name))
    }
    for service in services:
        # An agent that reads its key from a variable of its own gets the token too.
        keys = {x for name in _KEY_VARIABLES[service] for x in texts_to_redact(os.getenv(name, ""))}
        aliases = {name for name, x in {**known, **os.environ}.items() if x.strip() in keys}
        usual = [x for x in _KEY_VARIABLES[service] if x != _ONLY_IF_SET or from_environment(x)]
        variables |= dict.fromkeys([*usual, *aliases.difference(passed)], token)
        variables |= dict.fromkeys(URL_VARIABLES[service], url + _PATHS[service])
    direct = ",".join(filter(None, [from_environment("no_proxy", "NO_PROXY"), "127.0.0.1"]))
    variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if direct[0] == "*" else direct)
    installed = {name: str(Path.home() / folder) for name, folder in _IN_HOME.items()}
    return {**_DEFAULTS, **installed, **variables}


def in_copy(text: str, root: Path, copy: Path) -> str:
    """Return a command or a variable's value with the project's paths turned into the copy's."""
    return re.sub(rf"(?<![\w./-]){re.escape(str(root))}(?![\w.-])", lambda _: str(copy), text)


def pointed_at(
    variables: Mapping[str, str], root: Path, copy: Path, editable: Sequence[Path]
) -> dict[str, str]:
    """Return the variables changed so that tools work on the copy, and not on the project."""
    # An editable install would import the original, which reads the original's files.
    imported = [variables.get("PYTHONPATH", ""), *map(str, editable)]
    changed = {**variables, "PYTHONPATH": os.pathsep.join(filter(None, imported))}
    if not changed["PYTHONPATH"]:
        del changed["PYTHONPATH"]
    if copy != root:
        changed["PYTHONDONTWRITEBYTECODE"] = "1"  # it would go among the user's packages
    moved = {name: in_copy(value, root, copy) for name, value in changed.items()}
    return moved | dict.fromkeys(("PWD", _COPY_VARIABLE), str(copy))


class Installations:
    """Finds the installations that a command may use: those on `PATH`, and those that it names.

    `environments` are the Python environments in the project.
    """

    def __init__(self, root: Path, command: str, environments: Sequence[Path]) -> None:
        self._root = root
        self._named = _existing(_ABSOLUTE_PATH.findall(command))
        programs = [path for path in self._named if path.is_file() and os.access(path, os.X_OK)]
        folders = _existing(os.get_exec_path())
        folders += [each / "bin" for each in (*environments, Path(sys.prefix))]
        folders += [step.parent for program in programs for step in _steps(program)]
        self._installations = {self._installation(each) for each in _with_targets(folders)}
        pythons = (*self._installations, Path.home() / _IN_HOME["PYTHONUSERBASE"])
        self._packages = [folder for each in pythons for folder in each.glob(_SITE_PACKAGES)]
        self._sources = [source for folder in self._packages for source in _sources_of(folder)]

    def editable(self) -> list[Path]:
        """Return the project's folders from which Python may import it."""
        found = [each.resolve() for each in self._sources]
        if (self._root / "pyproject.toml").exists() or (self._root / "setup.py").exists():
            found.append(_import_folder(self._root))
        return [each for each in dict.fromkeys(found) if each.is_relative_to(self._root)]

    def mounts(self, readable: Sequence[Path], is_answers: Callable[[Path], bool]) -> Mounts:
        """Return read-only mounts of the system, the tools and `readable`, less their secrets."""
        settings = {name: f"~/{folder}" for name, folder in _IN_HOME.items()} | dict(os.environ)
        listed = (settings.get(name, "").split(os.pathsep) for name in _LIBRARY_VARIABLES)
        libraries = _existing(path for paths in listed for path in paths)
        tools = {x for x in (*self._installations, *self._packages) if self._is_apart(x)}
        others = {x for x in (*self._named, *libraries) if self._is_apart(x) and not is_answers(x)}
        others |= {x for x in self._sources if not x.is_relative_to(self._root)}
        # Another name for a part of the project must lead to the copy.
        aliases = {x for x in tools | others if x.resolve().is_relative_to(self._root)}
        tools, others = tools - aliases, {*(others - aliases), *readable}
        hidden = [path for folder in tools for path in private_within(folder, depth=2)]
        hidden += [path for folder in others for path in private_within(folder, is_answers)]
        hidden = [path for path in hidden if not path.is_relative_to(self._root)]
        shown = (*_SYSTEM, Path("/etc/resolv.conf").resolve(), *tools, *others)
        devices = [device for name in _GPUS for device in Path("/dev").glob(name)]
        return {
            **read_only(shown, [*hidden, *_not_public(Path("/etc"))]),
            **{x: ["--dev-bind", str(x), str(x)] for x in devices},
            **{
                x: ["--symlink", str(x.resolve()), str(x)]
                for x in aliases
                if {*aliases, *shown}.isdisjoint(x.parents)
            },
        }

    def _is_apart(self, path: Path) -> bool:
        """Say whether a path is outside the system and the project, and holds none of the home."""
        known = (*_SYSTEM, self._root, Path("/dev"), Path("/proc"))
        return not any(map(path.is_relative_to, known)) and not self._is_broad(path)

    def _is_broad(self, folder: Path) -> bool:
        own = (self._root.parent, Path.home().resolve() / ".local", Path("/tmp"), Path("/var"))
        return any(each.is_relative_to(folder.resolve()) for each in own)

    def _installation(self, folder: Path) -> Path:
        """Return the folder that holds all that the programs in this one need."""
        if "node_modules" in folder.parts:
            return Path(*folder.parts[: folder.parts.index("node_modules") + 1])
        is_part = folder.name in ("bin", "sbin", "shims") and not self._is_broad(folder.parent)
        return folder.parent if is_part else folder


def _existing(names: Iterable[str]) -> list[Path]:
    paths = (os.path.normpath(os.path.expanduser(name)) for name in names)  # noqa: PTH111
    return [Path(path) for path in paths if path.startswith("/") and os.access(path, os.R_OK)]


def _steps(path: Path) -> Iterator[Path]:
    """Yield a path, and each that it leads to by links."""
    for _ in range(_MOST_LINKS):
        yield path
        if not path.is_symlink():
            return
        path = Path(os.path.normpath(path.parent.resolve() / path.readlink()))


def _with_targets(folders: list[Path]) -> set[Path]:
    """Return these folders of programs, and those that their links lead into."""
    found = set[Path]()
    while folders:
        if (folder := folders.pop()) not in found and os.access(folder, os.R_OK | os.X_OK):
            found.add(folder)
            if folder.name in ("bin", ".bin"):
                links = (each for each in folder.glob("*") if each.is_symlink())
                folders += {step.parent for link in links for step in _steps(link)}
    return found


def _sources_of(packages: Path) -> Iterator[Path]:
    """Yield the other folders that a site-packages imports from, as editable installs make it."""
    for file in packages.glob("*.pth"):
        with contextlib.suppress(OSError, ValueError):
            yield from _existing(file.read_text().splitlines())
    for file in packages.glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError, LookupError):
            if (origin := json.loads(file.read_bytes()))["dir_info"]["editable"]:
                yield from map(_import_folder, _existing([unquote(urlsplit(origin["url"]).path)]))


def _import_folder(project: Path) -> Path:
    return project / "src" if (project / "src").is_dir() else project


def _not_public(folder: Path) -> Iterator[Path]:
    """Yield what we can read there and other users cannot, as when we are root."""
    for path in folder.iterdir():
        if not (mode := path.lstat().st_mode) & stat.S_IROTH:
            if os.access(path, os.R_OK):
                yield path
        elif stat.S_ISDIR(mode) and mode & stat.S_IXOTH:
            yield from _not_public(path)


def is_python_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def mirror_environment(root: Path, copy: Path, path: str) -> None:
    """Make a Python environment that imports the original's packages and runs its programs.

    It has no link to the original, and what is installed in it stays in it. It may be moved.
    """
    original, mirror = root / path, copy / path
    (mirror / "bin").mkdir()
    settings = original / "pyvenv.cfg"
    text = settings.read_text() if settings.exists() else f"home = {original / 'bin'}\n"
    (mirror / settings.name).write_text(text)
    for packages in original.glob(_SITE_PACKAGES):
        (own := mirror / packages.relative_to(original)).mkdir(parents=True)
        (own / "original.pth").write_text(f"import site; site.addsitedir({str(packages)!a})\n")
    if (python := (original / "bin/python").resolve()).is_file():
        shutil.copy(python, mirror / "bin/python")
        for pattern in ("libpython*.so.*", "libpython*.dylib"):  # it may look for these beside it
            for library in (python.parent.parent / "lib").glob(pattern):
                shutil.copy(library, mirror / "lib")
    for program in original.glob("bin/*"):
        if re.fullmatch(r"python[\d.]+t?", program.name):
            (mirror / "bin" / program.name).symlink_to("python")
        elif program.name != "python" and program.is_file() and os.access(program, os.X_OK):
            with program.open("rb") as file:
                is_python = re.match(rb"#!.*(\n'''exec.*)?python", file.read(1024))
            start = '"${0%/*}/python" ' if is_python else ""
            script = mirror / "bin" / program.name
            script.write_text(f'#!/bin/sh\nexec {start}{shlex.quote(str(program))} "$@"\n')
            script.chmod(0o755)
    (mirror / "bin/activate").write_text(
        f'export VIRTUAL_ENV="${_COPY_VARIABLE}"/{shlex.quote(path)}\n'
        'export PATH="$VIRTUAL_ENV/bin:$PATH"\n'
    )
