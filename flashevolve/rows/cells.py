"""Reads one cell of a table: as text, as plain JSON, as a model's reply or as an image."""

import ast
import base64
import binascii
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import attrs

from flashevolve.errors import ConfigError
from flashevolve.rows import table
from flashevolve.rows.table import excerpt, name_key

_DOCUMENTS = (".txt", ".md", ".json", ".yaml", ".yml")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@attrs.frozen
class Numeral:
    """A number as it was typed, so that 1.50 does not become 1.5."""

    text: str


def as_text(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | list | tuple | dict):
        return _as_json(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    text = value.text if isinstance(value, Numeral) else str(value)
    # Half an emoji, as left by truncated posts, could not be sent to a model.
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)


def as_plain(value: object) -> object:
    if isinstance(value, dict):
        return {as_text(key): as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if isinstance(value, Numeral):
        return json.loads(value.text) if math.isfinite(float(value.text)) else value.text
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else as_text(value)


def as_structure(value: object) -> object:
    """Return the list or object that a text cell holds, as JSON or as pandas writes it.

    Any other cell comes back as it is.
    """
    if not isinstance(value, str) or value.strip()[:1] + value.strip()[-1:] not in ("[]", "{}"):
        return value
    try:
        try:
            found = json.loads(value, parse_int=Numeral, parse_float=Numeral, strict=False)
        except ValueError:
            # NumPy writes ['a' 'b'], which Python would read as one text.
            if re.fullmatch(r"""\[(?:\s*+(?:'[^'\\]*+'|"[^"\\]*+"))++\s*+\]""", value.strip()):
                return [text[1:-1] for text in re.findall(r"""'[^']*'|"[^"]*\"""", value)]
            with warnings.catch_warnings(action="ignore"):
                found = ast.literal_eval(value.strip())
        check_depth("", found)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
    return found if isinstance(found, list | dict) else value


def check_depth(place: str, value: object, depth: int = 0) -> None:
    if not isinstance(value, dict | list | tuple):
        return
    if depth > table.MAX_DEPTH:
        raise table.too_deep(place)
    for item in value.values() if isinstance(value, dict) else value:
        check_depth(place, item, depth + 1)


def _as_json(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{_as_json(key)}: {_as_json(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    if isinstance(value, Numeral):
        return value.text
    return json.dumps(as_plain(value), ensure_ascii=False)


def steps_of(path: str) -> list[str]:
    """Split a path, such as `choices[0].text` or `choices.0.text`, into its keys."""
    return re.sub(r"\[(-?\d+)\]", r".\1", path).split(".")


def value_at(value: object, steps: Sequence[str]) -> object:
    """Follow keys and list positions into a cell. Return None if they lead nowhere."""
    for step in steps:
        match as_structure(value):
            case dict() as fields:
                alike = (x for key, x in fields.items() if name_key(str(key)) == name_key(step))
                value = fields[step] if step in fields else next(alike, None)
            case list() as items if re.fullmatch(r"-?\d{1,9}", step):
                value = items[int(step)] if -len(items) <= int(step) < len(items) else None
            case _:
                return None
    return value


def loaded(place: str, cell: object, folder: Path) -> object:
    """Return the text of the file that a promptfoo value names, or any other value as it is.

    The text may reach a model, so it must be in a plain document under the data's own folder.
    """
    if not (isinstance(cell, str) and cell.startswith("file://")):
        return cell
    try:
        path = (folder / cell.removeprefix("file://")).resolve()
        if path.suffix.lower() in _DOCUMENTS and path.is_relative_to(folder.resolve()):
            table.check_bytes(str(path), path.stat().st_size)
            return path.read_text("utf-8-sig").strip()
        problem = f"Only {', '.join(_DOCUMENTS)} files under the data's folder are read"
    except (OSError, ValueError) as error:
        problem = str(error)
    raise ConfigError(f"{place}: cannot load {excerpt(cell, 200)}. {problem}.")


# Answers, as providers, tracing services and labelling tools wrap them


_MODEL_ROLES = ("assistant", "gpt", "ai", "model")


def reply_in(cell: object) -> list[object] | None:
    """Return the model's turn in a logged response, as a conversation of one turn.

    A call that failed gives an empty turn. Any other cell gives None.
    """
    match value := as_structure(cell):
        case {"role": role, "content": _} | {"role": role, "parts": _} | {"from": role, "value": _}:
            return [value] if role in _MODEL_ROLES else None
        case {"role": "assistant", "tool_calls": calls}:
            return [{"role": "assistant", "content": None, "tool_calls": calls}]
        case {"type": "ai", "content": _} | {"type": "ai", "data": {"content": _}}:
            return [value]
        case {"lc": _, "id": [*_, "AIMessage" | "AIMessageChunk"]}:
            return [value]
        case {"object": "response", "output": list(items)}:
            said = (value_at(x, ["content"]) if value_at(x, ["role"]) else [x] for x in items)
            parts = [part for each in said if isinstance(each, list) for part in each]
            return [{"role": "assistant", "content": parts}]
        case {"error": {"message": _, "type": _} | {"message": _, "code": _}}:
            return [{"role": "assistant", "content": ""}]
        case {"text": str(text), "finish_reason": _} | {"text": str(text), "type": "Generation"}:
            return [{"role": "assistant", "content": text}]
        case [{"type": "text" | "output_text", "text": _} | {"type": "thinking" | "tool_use"}, *_]:
            return [{"role": "assistant", "content": value}]
        case [{"type": "reasoning" | "message"}, *_]:
            return reply_in({"object": "response", "output": value})
        case [{"message": dict()} | {"content": dict()} | {"text": _} | list() as first, *_]:
            return reply_in(first)
        case {"messages": [*_, last]}:
            return reply_in(last)
        case dict():
            keys = "body result message choices candidates generations content output"
            inner = (value.get(key) for key in keys.split())
            return next(filter(None, (reply_in(x) for x in inner if not isinstance(x, str))), None)
    return None


def annotated(cell: object) -> object:
    """Return what most of Label Studio's annotations of one task say, or None if they are split.

    One control gives its value, and several an object. Any other cell comes back as it is.
    """
    match as_structure(cell):
        case [{"result": list()}, *_] as annotations:
            done = [x for x in annotations if isinstance(x, dict) and not x.get("was_cancelled")]
        case _:
            return cell
    trusted = [each for each in done if each.get("ground_truth")] or done
    said = [_controls(each.get("result") or []) for each in trusted]
    votes = Counter(map(as_text, said))
    return next((each for each in said if 2 * votes[as_text(each)] > len(said)), None)


def _controls(results: list[object]) -> object:
    found: dict[str, object] = {}
    for result in results:
        match result:
            case {"from_name": str(name), "value": {"choices": [*texts]} | {"text": [*texts]}}:
                found[name] = ", ".join(sorted(map(as_text, texts)))
            case {"from_name": str(name), "value": {"rating": number} | {"number": number}}:
                found[name] = number
            case {"from_name": str(name), "value": region}:
                earlier = found.get(name)
                found[name] = [*earlier, region] if isinstance(earlier, list) else [region]
    return dict(sorted(found.items())) if len(found) > 1 else next(iter(found.values()), None)


# Images


_IMAGE_NAME = re.compile(
    r"(input )?(image|img|photo|picture|screenshot|scan|figure)s?( ?(path|url|file|name|\d+))*"
)
_IMAGE_FILE = re.compile(r"[^\n]{1,2000}\.(png|jpe?g|gif|webp|bmp|tiff?|heic|svg)(\?\S*)?", re.I)
_WEB = re.compile(r"https?://\S+")
_BARE_BASE64 = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"WEBP": "webp"}


@attrs.define
class ImageReader:
    """Reads the images of one data file, each once, and holds their total size to the limit."""

    folder: Path
    _urls: dict[Path, str] = attrs.Factory(dict)
    _size: int = 0

    def holds_images(self, column: str, cell: object, *, named: bool) -> bool:
        """Say whether a cell holds images.

        A file's name or a link may be mere text, so it counts only if the file exists, or the
        column is named like an image. A link also counts in a column that the user `named`.
        """
        match _listed(cell):
            case [{"bytes": bytes() as content}, *_]:
                return _kind(content) is not None
            case [bytes() as content, *_]:
                return _kind(content) is not None
            case [str(text) | {"path": str(text)}, *_]:
                text, by_name = text.strip(), is_image_name(column)
                if text.startswith("data:image/") or _is_bare_base64(text):
                    return True
                if _WEB.fullmatch(text):
                    return by_name or (named and bool(_IMAGE_FILE.fullmatch(text)))
                return bool(_IMAGE_FILE.fullmatch(text)) and (by_name or bool(self._find(text)))
        return False

    def urls(self, place: str, cell: object) -> list[str]:
        """Return the images in a cell as URLs. Files and bytes become data URLs."""
        return [self._url(place, each) for each in _listed(cell)]

    def _url(self, place: str, image: object) -> str:
        if isinstance(image, dict):
            image = image.get("bytes") or image.get("path")
        if isinstance(image, bytes):
            return _data_url(place, "the image", image)
        text = str(image).strip()
        if _WEB.fullmatch(text):
            return text
        if text.startswith("data:") or _is_bare_base64(text):
            try:
                content = base64.b64decode(text.rpartition(",")[2])
            except (binascii.Error, ValueError):
                raise ConfigError(
                    f"{place}: the image's base64 text is damaged or cut short. Spreadsheets cut "
                    "long cells, so give the path of an image file."
                ) from None
            return _data_url(place, "the image", content)
        if (path := self._find(text)) is None:
            raise ConfigError(
                f"{place}: there is no image file {excerpt(text, 200)}. "
                f"Paths are taken from {self.folder}, then from the current folder."
            )
        if path not in self._urls:
            self._urls[path] = _data_url(place, excerpt(text, 200), self._read(place, path))
        return self._urls[path]

    def _read(self, place: str, path: Path) -> bytes:
        try:
            size = path.stat().st_size
            table.check_image(place, size)
            self._size += size
            table.check_bytes(f"{place}: with its images, the file", self._size)
            return path.read_bytes()
        except OSError as error:
            raise ConfigError(f"{place}: cannot read the image: {error}") from None

    def _find(self, text: str) -> Path | None:
        name = text.removeprefix("file://")
        try:
            spellings = [Path(each).expanduser() for each in (name, name.replace("\\", "/"))]
            paths = (folder / each for folder in (self.folder, Path()) for each in spellings)
            return next((path for path in paths if path.is_file()), None)
        except (OSError, RuntimeError, ValueError):  # too long for a path, or no such user
            return None


def is_image_name(column: str) -> bool:
    return _IMAGE_NAME.fullmatch(name_key(column)) is not None


def _listed(cell: object) -> list[object]:
    value = as_structure(cell)
    return [each for each in (value if isinstance(value, list) else [value]) if each]


def _is_bare_base64(text: str) -> bool:
    return text.startswith(_BARE_BASE64) and len(text) > 40 and " " not in text


def _kind(content: bytes) -> str | None:
    start = content[8:12] if content.startswith(b"RIFF") else content[:4]
    return next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)


def _data_url(place: str, name: str, content: bytes) -> str:
    """Encode an image. Its content decides the type, so that no other file can be sent as one."""
    table.check_image(place, len(content))
    if (kind := _kind(content)) is None:
        raise ConfigError(
            f"{place}: {name} is not a PNG, JPEG, GIF or WebP image. Convert it to one of those."
        )
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
