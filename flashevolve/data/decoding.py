"""Turn a text file's bytes into text."""

import json
import re

from flashevolve.data.table import excerpt
from flashevolve.errors import ConfigError

_FIX = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'


def decode(source: str, content: bytes) -> tuple[str, tuple[str, ...]]:
    """The text, with every line ending in a line feed, and a warning if its encoding is a guess."""
    # Despite its home, this tells UTF-8, -16 and -32 apart in any text, marked or not.
    encoding = json.detect_encoding(content)
    warnings: tuple[str, ...] = ()
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        if encoding != "utf-8" or not _looks_western(content):
            raise ConfigError(
                f"{source}, line {line}: the text is not valid {error.encoding.upper()}. {_FIX}"
            ) from None
        text = content.decode("cp1252")
        sample = excerpt(text[max(0, error.start - 15) : error.start + 15])
        warnings = (
            f"{source} is not UTF-8 and was read as Windows-1252: line {line} has {sample}. "
            "If that looks wrong, save the file as UTF-8.",
        )
    # Fixed-width exports pad with NULs; binary files have other control characters too.
    if "\0" in text and re.search("[\x01-\x08]", text):
        raise ConfigError(f"{source} holds binary data, not text. {_FIX}")
    return re.sub(r"\r+\n|\r", "\n", text.replace("\0", "").strip("\ufeff\x1a")), warnings


def _looks_western(content: bytes) -> bool:
    """Windows-1252 decodes nearly anything, so rule out damaged UTF-8 and other alphabets."""
    if "\ufffd" in content.decode("cp1252", errors="replace"):
        return False
    as_utf8 = content.decode(errors="replace")
    invalid = as_utf8.count("\ufffd")
    ascii_count = len(content.decode("ascii", errors="ignore"))
    valid = len(as_utf8) - ascii_count - invalid
    return valid < invalid < ascii_count / 3
