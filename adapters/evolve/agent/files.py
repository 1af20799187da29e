"""Reads and writes the files that evolve, and says why a candidate's files may not be run."""

from __future__ import annotations

import ast
import glob
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TypedDict

import attrs
import yaml

from flashevolve._util.text import one_line
from flashevolve.algorithm import unified_diff
from flashevolve.errors import ConfigError
from flashevolve.pool import Artifact
from flashevolve.values import Json

MAX_BYTES = 1 << 20

_BOM, _SKILL = "\ufeff", "SKILL.md"
_SHORTEST_QUOTED = 40  # characters; a shorter text might be in a prompt by chance


class Style(TypedDict):
    """Holds how a file was saved. A component's text has neither the mark nor the CRs."""

    bom: bool
    crlf: bool
    final_newline: bool


def read_files(
    root: Path, names: Iterable[str | os.PathLike[str]]
) -> tuple[dict[str, str], dict[str, Style]]:
    """Return the texts and the styles by path from `root`. A name may be a pattern."""
    texts, styles = {}, {}
    for path in (path for name in names for path in _matches(root, os.fspath(name))):
        if not path.is_relative_to(root):
            raise ConfigError(
                f"{path} is outside the project, {root}. Run from a folder that holds it and the "
                "agent, or name that folder with --project."
            )
        name, text = path.relative_to(root).as_posix(), _text_of(path)
        if path.name == _SKILL and "skills" in path.parts and not text.strip(f"{_BOM} \r\n"):
            raise ConfigError(
                f"{name} is empty, and agents load no skill without front matter. Begin it with "
                f"these four lines:\n---\nname: {path.parent.name}\n"
                "description: What it does, and when to use it.\n---"
            )
        crlf = 0 < text.count("\r\n") == text.count("\n")
        styles[name] = Style(bom=text[:1] == _BOM, crlf=crlf, final_newline=text[-1:] in ("\n", ""))
        texts[name] = text.removeprefix(_BOM).replace("\r\n", "\n" if crlf else "\r\n")
    if not texts:
        raise ConfigError("name at least one file to evolve, such as SKILL.md")
    return texts, styles


def _matches(root: Path, name: str) -> Sequence[Path]:
    """Look in the working folder if that finds files of the project, and else in the project."""
    found: list[Path] = []
    for folder in (Path.cwd(), root):
        literal = folder / Path(name).expanduser()
        matched = sorted(glob.glob(name, root_dir=folder, recursive=True))  # noqa: PTH207
        paths = [literal] if literal.exists() else [folder / each for each in matched]
        found = [path.resolve() for path in paths if path is literal or path.is_file()] or found
        if found and all(path.is_relative_to(root) for path in found):
            break
    if not found:
        raise ConfigError(f"there is no file {name}. To start from nothing, create it empty.")
    return found


def _text_of(path: Path) -> str:
    if not path.is_file():
        raise ConfigError(f"{path} is not a file. Name the files in a folder, as in prompts/*.txt")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} has over {MAX_BYTES >> 20} MB, which is too much to evolve")
        return path.read_bytes().decode()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        # Another encoding could not hold whatever the model writes.
        raise ConfigError(f"{path} is not text in UTF-8. Save it as that.") from None


def as_saved(artifact: Artifact, styles: Mapping[str, Style]) -> dict[str, str]:
    """Return each file's text with its mark and its line endings."""

    def saved(text: str, style: Style) -> str:
        text = text.encode(errors="replace").decode()  # a model may write half of a pair
        if style["final_newline"] and text and not text.endswith("\n"):
            text += "\n"
        if style["crlf"]:
            text = text.replace("\r\n", "\n").replace("\n", "\r\n")
        return _BOM + text if style["bom"] else text

    return {name: saved(text, styles[name]) for name, text in artifact.items()}


def patch(old: Artifact, new: Artifact, styles: Mapping[str, Style]) -> str:
    """Return the patch that turns the one artifact's files into the other's."""
    before, after = as_saved(old, styles), as_saved(new, styles)
    return "".join(unified_diff(name, before[name], after[name]) for name in after)


def with_names(text: str, files: Mapping[str, str]) -> str:
    """Return a text in which each of these files, where it is quoted whole, is named instead."""
    for name, saved in files.items():
        for form in (saved.strip(), _plain(saved).strip(), _body(saved)):
            if len(form) >= _SHORTEST_QUOTED:
                text = text.replace(form, f"[the text of {name}]")
    return text


def original_in(
    requests: Json, originals: Mapping[str, str], candidates: Mapping[str, str]
) -> str | None:
    """Name a file whose original these requests quote whole, with nothing of the candidate's."""
    changed = [name for name, text in originals.items() if _body(text) != _body(candidates[name])]
    sent = json.dumps(requests).replace("\\r\\n", "\\n") if changed else ""

    def was_sent(text: str) -> bool:
        return json.dumps(text)[1:-1] in sent

    for name in changed:
        old, new = _body(originals[name]), _body(candidates[name])
        added = {line.strip() for line in _COMMENT.sub("", new).splitlines() if line not in old}
        others = (_body(text) for other, text in candidates.items() if other != name)
        is_told_apart = (added or old not in new) and not any(old in text for text in others)
        is_quoted = len(old) >= _SHORTEST_QUOTED and was_sent(old)
        if is_told_apart and is_quoted and not any(map(was_sent, added)):
            return name
    return None


def _plain(saved: str) -> str:
    return saved.removeprefix(_BOM).replace("\r\n", "\n")


def _body(saved: str) -> str:
    return _FRONT_MATTER.sub("", _plain(saved), count=1).strip()


_MAX_DESCRIPTION = 1024
_SKILL_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")
_COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)  # some agents take these out
# Claude Code runs these commands as it loads a skill, and fills these variables.
_SHELL_COMMAND = re.compile(r"!`[^`]+`|(`{3,}|~{3,})!.*?(\1|\Z)", re.DOTALL)
_SKILL_VARIABLE = re.compile(r"\$ARGUMENTS(\[\d+\])?|\$\{CLAUDE_\w+\}")
_POSITIONAL = re.compile(r"\$\d\b(?![.,]\d)")
_FRONT_MATTER = re.compile(r"\A[\s\ufeff]*---[ \t\r]*\n(.*?\n)??---[ \t\r]*(\n|\Z)", re.DOTALL)
_DESCRIPTION = re.compile(r"^description:.*\n(([ \t].*|\r?)\n)*", re.MULTILINE)
_PARSERS: dict[str, Callable[[str], object]] = {
    ".json": json.loads,
    ".toml": tomllib.loads,
    ".yaml": lambda text: list(yaml.compose_all(text)),
    ".yml": lambda text: list(yaml.compose_all(text)),
    ".py": ast.parse,
}
_OTHER_CODE = (".js", ".mjs", ".ts", ".tsx", ".sh", ".go", ".rs", ".java", ".rb", ".sql", ".jsonl")
_UNPARSED = (ValueError, SyntaxError, RecursionError, yaml.YAMLError)


@attrs.frozen
class FileCheck:
    """Gives the reason against a new text for one of the `seed` files, or None."""

    seed: Mapping[str, str]

    def __call__(self, name: str, text: str) -> str | None:
        kind = _kind(name)
        if kind not in _PARSERS:
            if problem := _front_matter_problem(PurePosixPath(name), self.seed[name], text):
                return f"the front matter of {name} {problem}"
            return None if has_syntax(name) else _expansion_problem(name, self.seed[name], text)
        if _parses(_PARSERS[kind], self.seed[name]) and not _parses(_PARSERS[kind], text):
            return f"{name} is no longer valid {kind[1:].upper()}"
        return None


def has_syntax(name: str) -> bool:
    """Say whether a file holds code or data, in which a line of advice cannot simply be added."""
    return _kind(name) in (*_PARSERS, *_OTHER_CODE)


def _kind(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _parses(parse: Callable[[str], object], text: str) -> bool:
    try:
        parse(text)
    except _UNPARSED:
        return False
    return True


def _expansion_problem(name: str, old: str, new: str) -> str | None:
    """Refuse a new command that an agent would run on loading the file, and a lost variable."""

    def lacking(pattern: re.Pattern[str], one: str, other: str) -> str | None:
        known = {found[0] for found in pattern.finditer(other)}
        return next((found[0] for found in pattern.finditer(one) if found[0] not in known), None)

    if command := lacking(_SHELL_COMMAND, new, old):
        return f"{name} may not gain {one_line(command, 60)}, which would run as the file is loaded"
    lost = lacking(_SKILL_VARIABLE, old, new)
    if lost is None and "argument-hint:" in old:  # in other files, $1 is a price
        lost = lacking(_POSITIONAL, old, new)
    return lost and f"{name} lost the variable {lost}, which must stay exactly as it is written"


def _front_matter_problem(path: PurePosixPath, old_text: str, new_text: str) -> str | None:
    """Allow a new description and nothing else, since other keys grant tools and run hooks.

    A skill that has no front matter may gain the two keys that the specification requires.
    """
    old, new = (found and found[0] for found in map(_FRONT_MATTER.match, (old_text, new_text)))
    if not old and new and path.name == _SKILL:
        name = path.parent.name or str((_fields(new) or {}).get("name"))
        only = f"---\nname: {name}\n---"
        if not _SKILL_NAME.fullmatch(name) or _DESCRIPTION.sub("", new, count=1).rstrip() != only:
            return f"may have only `name: {path.parent.name or 'a-name'}` and a description"
        old = only
    if not old:
        return "may not be added" if new else None
    if not new:
        return "must stay at the top of the file, between two lines of ---"
    if old.rstrip() == new.rstrip() and _FRONT_MATTER.match(old_text):
        return None
    if _DESCRIPTION.sub("", old, count=1).rstrip() != _DESCRIPTION.sub("", new, count=1).rstrip():
        return "may change only in its description"
    was, now = _fields(old), _fields(new)
    # Loaders that are not YAML parsers take any `---` as the end, and any `key:` line as a key.
    written = "".join(found[0] for found in _DESCRIPTION.finditer(new))
    if now is None or re.search(r"---|[\n\r]\s*[\w-]+:", written):
        return "must be valid YAML, with a description that holds no `---` and no line like a key"
    description = now.pop("description", None)
    if not isinstance(description, str) or not 0 < len(description.strip()) <= _MAX_DESCRIPTION:
        return f"needs a description of 1 to {_MAX_DESCRIPTION:,} characters"
    if path.name == _SKILL and re.search("[<>]", description):
        return "may not have < or > in its description"
    if written.count("#") > description.count("#"):
        return "needs quotes around a description with a #, at which YAML would end it"
    if was is not None and now != {key: was[key] for key in was if key != "description"}:
        return "may change only in its description"
    return None


def _fields(front_matter: str) -> dict[object, object] | None:
    try:
        fields = yaml.safe_load(front_matter.strip()[3:-3])
    except _UNPARSED:
        return None
    return fields if isinstance(fields, dict) else None
