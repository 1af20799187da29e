"""Finds where a server is and how to authenticate to it, from options or the environment.

No error here quotes a value: a malformed URL or header may hold a secret anywhere.
"""

import base64
import json
import os
import re
import threading
from collections.abc import Iterable, Mapping
from urllib.parse import quote

import attrs
import httpx

from flashevolve._util.diagnostics import keep_secret, redacted
from flashevolve.backend import Reply, ToolCall
from flashevolve.errors import ConfigError
from flashevolve.models.model import account_of

_SHORTEST_REAL_SECRET = 8
_LIKE_A_KEY = re.compile(r"(?=.*\d)\S{12,}|\S{20,}")
_LONGEST_QUOTE = 500
_PLAIN_HEADERS = re.compile("referer|title|version|beta|user-agent|content-type")
_ACCOUNT_HEADERS = re.compile("auth|key|token|secret|cookie|organization|project|workspace")

_adding = threading.Lock()


class Redactor:
    """Replaces each secret with `[redacted]`, whether it is plain or escaped."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._known: set[str] = set()
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        new = {spelling for secret in secrets if secret for spelling in _spellings(secret)}
        with _adding:
            self._known |= new
            longest_first = sorted(self._known, key=len, reverse=True)
            choices = "|".join(map(_pattern, longest_first))
            self._pattern = re.compile(choices) if choices else None
            self._keys = list(filter(_LIKE_A_KEY.fullmatch, longest_first))
            keep_secret(self._keys)

    def __call__(self, text: str) -> str:
        return self._pattern.sub("[redacted]", text) if self._pattern else text

    def keys_only(self, text: str) -> str:
        """Remove only what looks like a real key, since a placeholder may be an ordinary word."""
        for key in self._keys:
            text = text.replace(key, "[redacted]")
        return text

    def in_reply(self, reply: Reply) -> Reply:
        note = reply.note and self.quote(reply.note)
        calls = (ToolCall(*map(self.keys_only, attrs.astuple(x))) for x in reply.tool_calls)
        return attrs.evolve(reply, text=self.keys_only(reply.text), note=note, tool_calls=(*calls,))

    def quote(self, said: str) -> str:
        """Return one short printable line, redacted before a cut can leave half a key."""
        line = " ".join(redacted(self(said)).split())
        shown = "".join(c if c.isprintable() else "?" for c in line[:_LONGEST_QUOTE])
        return shown if len(line) <= _LONGEST_QUOTE else f"{shown} [cut]"


def _spellings(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    return {secret, in_json, in_json.replace("/", r"\/"), quote(secret, safe="")}


def _pattern(secret: str) -> str:
    if len(secret) >= _SHORTEST_REAL_SECRET:
        return re.escape(secret)
    # A placeholder such as "x" must not eat the letters of other words.
    return rf"(?<!\w){re.escape(secret)}(?!\w)"


@attrs.frozen
class Service:
    """Names the environment variables of a provider, the usual ones first."""

    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]
    default_url: str = ""
    example: str = attrs.Factory(lambda self: self.default_url, takes_self=True)
    headers_variable: str = ""

    def url(self, base_url: str | None) -> httpx.URL:
        text = base_url or from_environment(*self.url_variables) or self.default_url
        if not text:
            raise ConfigError(
                f"the model needs its server's address. Set {self.url_variables[0]}, or pass "
                f"base_url, as in {self.example}"
            )
        if (url := _parsed(text)) is None:
            raise ConfigError(
                f"base_url (or {self.url_variables[0]}) must be an http:// or https:// URL with a "
                f"host, such as {self.example}. Percent-encode any punctuation or space in a "
                "password."
            )
        return url

    def key(self, api_key: str | None) -> str:
        key = from_environment(*self.key_variables) if api_key is None else api_key
        return checked_key(key, f"api_key (or {self.key_variables[0]})")

    def custom_headers(self) -> dict[str, str]:
        """Return the environment's headers, one `Name: value` to a line as the SDKs read them."""
        text = from_environment(self.headers_variable)
        lines = [line.partition(":") for line in text.splitlines() if line.strip()]
        if not all(colon and _is_header(name.strip(), value) for name, colon, value in lines):
            raise ConfigError(f"{self.headers_variable} must have one 'Name: value' on each line")
        return {name.strip(): value for name, _, value in lines}


class Access:
    """Holds a server's URL and headers. `root` has no credentials or query; later headers win.

    A user and password in the URL are sent as basic authentication, in place of a bearer token.
    """

    def __init__(self, url: httpx.URL, *headers: Mapping[str, str] | None) -> None:
        path, mark, query = url.raw_path.decode().partition("?")
        self.host = url.host
        self.root = f"{url.scheme}://{url.netloc.decode()}{path.rstrip('/')}"
        self.headers = {"content-type": "application/json", "user-agent": "flashevolve"}
        self._query = mark + query
        given = [_checked_headers(each) for each in (*headers, _basic(url)) if each is not None]
        secrets = _secrets_of(url)
        for layer in given:
            self.headers |= layer
            secrets += [
                re.sub("^(Bearer|Basic) ", "", value)
                for name, value in layer.items()
                if not _PLAIN_HEADERS.search(name)
            ]
        self.redact = Redactor(secrets)
        paying = (value for name, value in self.headers.items() if _ACCOUNT_HEADERS.search(name))
        self.account = account_of([self.root, *_secrets_of(url), *paying])

    def __repr__(self) -> str:
        return f"Access({self.endpoint!r})"

    @property
    def endpoint(self) -> str:
        return self.redact.keys_only(self.root)

    @property
    def has_credentials(self) -> bool:
        return not self.headers.keys().isdisjoint(("authorization", "api-key", "x-api-key"))

    def url(self, path: str, *, above: str = "") -> httpx.URL:
        return httpx.URL(f"{self.root.removesuffix(above)}{path}{self._query}")


def from_environment(*names: str) -> str:
    return next((value for name in names if (value := os.environ.get(name, "").strip())), "")


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def checked_key(key: object, name: str) -> str:
    if not isinstance(key, str) or not re.fullmatch("[!-~]*", key.strip()):
        raise ConfigError(f"{name} must be ASCII text without spaces or line breaks; copy it again")
    return key.strip()


def secrets_in_url(text: str) -> list[str]:
    return _secrets_of(url) if (url := _parsed(text)) else []


def _secrets_of(url: httpx.URL) -> list[str]:
    in_query = [value for name, value in url.params.multi_items() if name != "api-version"]
    return [url.username, url.password, *in_query]


def trimmed(url: httpx.URL, *endings: str) -> httpx.URL:
    """Return the URL without these endings of its path, which users paste along with it."""
    path = url.raw_path.decode().partition("?")[0].rstrip("/")
    for ending in endings:
        path = path.removesuffix(ending)
    return url.copy_with(path=path or "/")


def _parsed(text: str) -> httpx.URL | None:
    try:
        url = httpx.URL(str(text).strip())
        has_host = re.fullmatch(r"[\w.:-]+", url.host)
    except (httpx.InvalidURL, ValueError):
        return None
    has_port = url.port is None or 0 < url.port < 65_536
    # An @ after the host is the end of a password that was not percent-encoded.
    split_password = b"@" in url.raw_path.replace(b"/@", b"/") or url.fragment
    usable = url.scheme in ("http", "https") and has_host and has_port and not split_password
    return url if usable else None


def _basic(url: httpx.URL) -> dict[str, str]:
    token = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    return {"authorization": f"Basic {token}"} if url.userinfo else {}


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping) or not all(map(_is_header, headers, headers.values())):
        raise ConfigError("headers must be a dict of names and values, each one line of ASCII")
    return {name.lower(): value.strip() for name, value in headers.items() if value.strip()}


def _is_header(name: object, value: object) -> bool:
    if not isinstance(name, str) or not isinstance(value, str):
        return False
    return bool(re.fullmatch("[A-Za-z0-9_.-]+", name) and re.fullmatch("[ -~]*", value.strip()))
