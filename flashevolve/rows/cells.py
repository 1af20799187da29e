"""Reads one cell of a table: as text, as plain JSON or as an image."""

import ast
import base64
import binascii
import json
import math
import re
import warnings
from pathlib import Path

import attrs

from flashevolve.errors import ConfigError
from flashevolve.rows import table
from flashevolve.rows.table import excerpt, name_key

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
