"""Recognises what confined code must not read: secrets, in variables or files, and runs' logs."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from flashevolve.log.files import LOG_NAME

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|_PASS|_PWD|_PAT|_AUTH|_DSN)$"
    r"|(^|_)(SECRET|PASSWORD|API_?KEY|PRIVATE_KEY|WEBHOOK|CUSTOM_HEADERS)(_|$)",
    re.IGNORECASE,
)
_SETTING = re.compile(r"\d{0,5}|true|false|yes|no|on|off|none|null", re.IGNORECASE)
_SECRET_SHAPE = re.compile(
    r"\b(?:postgres|mysql|mariadb|mssql|mongodb|redis|amqp)[\w+]*://\S+"
    r"|://[^\s/:@]*:[^\s/]+@"
    r"|(?i:[?&; ](?:\w*key|\w*token|password|pwd|secret|sig)=)(?P<in_query>[^\s&;]+)"
    r"|\b(?:[sr]k[-_]|gh[pousr]_|github_pat_|xox[a-z]-|hf_|AKIA)[\w-]{16,}"
    r"|PRIVATE KEY-----"
)
_RANDOM = re.compile(r"(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{20}")
_WORTH_REDACTING = re.compile(r"(?s).{12,}|(?=.*\d)(?=.*\D).{8,}")  # and unlikely to be a word

_BACKUP = r"(~|\.(bak|backup|old|orig|save))?"
_SETTINGS_FILE = re.compile(
    rf"(\.env([._-].*)?|.*\.(env|tfvars)|\.envrc|\.flaskenv|\.dev\.vars|\.npmrc){_BACKUP}"
)
_EXAMPLE = re.compile(r"\.(example|sample|template|dist)\b")
_CREDENTIALS = re.compile(
    r"(\.(ssh|aws|azure|gnupg|kube|netrc|pgpass|pypirc|git-credentials|secrets)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.*\.(p12|pfx|tfstate)|master\.key"
    r"|(\.?credentials|\.?secrets?|client_secret.*|service[-_]account.*)\.(json|toml|ya?ml|ini))"
    + _BACKUP
)
_INSTALLED = re.compile(r"node_modules|.*-packages|__pycache__")


def is_secret(name: str, value: str, *, in_file: bool = False) -> bool:
    """Judge a variable by its name and its value.

    In a file of settings, any random-looking value counts. The environment has many that are ids.
    """
    if _SETTING.fullmatch(value := value.strip()):
        return False
    is_random = in_file and not value.startswith(("/", ".")) and _RANDOM.search(value)
    return bool(_SECRET_NAME.search(name) or _SECRET_SHAPE.search(value) or is_random)


def texts_to_redact(secret: str) -> list[str]:
    """Return a secret value, and any password or key within it, unless they are too short."""
    parts = [secret.strip(), *re.findall(r"://[^\s/:@]*:([^\s/]+)@", secret)]
    parts += [found["in_query"] or "" for found in _SECRET_SHAPE.finditer(secret)]
    return list(filter(_WORTH_REDACTING.fullmatch, parts))


def is_settings_file(name: str) -> bool:
    """Say whether a file of this name holds lines of NAME=value, of which some may be secret."""
    return bool(_SETTINGS_FILE.fullmatch(name)) and not _EXAMPLE.search(name)


def holds_credentials(path: Path) -> bool:
    if path.suffix in (".pem", ".key") and b"PRIVATE KEY-----" in _start_of(path):
        return True
    return bool(_CREDENTIALS.fullmatch(path.name))


def is_of_a_run(path: Path) -> bool:
    """Say whether this is a run's folder, or its log."""
    log = path if path.name == LOG_NAME else path / LOG_NAME
    return b'"flashevolve"' in _start_of(log)[:32]


def private_within(
    folder: Path, also: Callable[[Path], bool] | None = None, *, depth: float = math.inf
) -> Iterator[Path]:
    """Yield a folder's hidden entries and, down to `depth`, its secrets, runs and repositories.

    Links are passed over: in a sandbox, one leads only to what is shown and searched anyway.
    """
    folders = [] if _INSTALLED.fullmatch(folder.name) else [folder]
    while folders:
        with contextlib.suppress(OSError), os.scandir(parent := folders.pop()) as entries:
            for entry in entries:
                if entry.is_symlink() or _INSTALLED.fullmatch(name := entry.name):
                    continue
                path, is_folder = parent / name, entry.is_dir()
                if (
                    (name.startswith(".") and parent is folder)
                    or name == ".git"
                    or is_settings_file(name)
                    or holds_credentials(path)
                    or ((is_folder or name == LOG_NAME) and is_of_a_run(path))
                    or (also is not None and also(path))
                ):
                    yield path
                elif is_folder and len(path.parts) - len(folder.parts) < depth:
                    folders.append(path)


def _start_of(file: Path) -> bytes:
    with contextlib.suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(1 << 14)
    return b""
