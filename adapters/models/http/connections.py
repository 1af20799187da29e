"""Keeps a provider's HTTP connections, and reads the rate limits in a server's headers.

One shared httpx pool rescans all its connections for each idle one, which stalls the loop for
seconds at a few hundred requests. So each connection here is a pool of one, kept on a stack.
"""

from __future__ import annotations

import base64
import contextlib
import ipaddress
import math
import re
import resource
import socket
import ssl
import urllib.request
from collections.abc import Mapping

import httpx
import trio

from flashevolve.errors import ModelError, ModelUnavailable, TransientError
from flashevolve.models.limits import KINDS, ReportedLimit

# vLLM closes idle connections after 5 s, and a request sent just as it does so is lost.
_LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=4.0)
_CONNECTING = {"timeout": {"connect": 30.0}}  # the system would wait minutes for a dead host
# A long reply is minutes of silence, which routers take for a connection that nobody uses.
_KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), 60)
        for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
        if hasattr(socket, name)
    ),
]
_WANTED_OPEN_FILES = (65_536, 10_240)  # macOS may refuse the first.


class Connections:
    """Talks to the host of one URL over as many connections as there are requests in flight.

    There are no redirects or retries, and only connecting has a timeout. Errors may quote the
    server, so the caller removes its secrets from them, and the proxy's `secrets`.
    """

    def __init__(self, url: httpx.URL, headers: Mapping[str, str]) -> None:
        self._headers = httpx.Headers(headers)
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._closed = False
        self._tls = _tls_context(url)
        try:
            self._proxy = proxy_for(url)
            self._idle.append(self._new_connection())
            self.secrets = _proxy_secrets(httpx.URL(self._proxy or ""))
        except (ValueError, ImportError, httpx.InvalidURL):
            # The original error quotes the proxy's URL, which may hold a password.
            raise ModelUnavailable(
                "the proxy in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY cannot be used. Give an "
                'http:// or https:// URL; for SOCKS, run pip install "httpx[socks]".'
            ) from None
        _raise_open_file_limit()

    async def send(
        self, url: httpx.URL, content: bytes | None, defaults: Mapping[str, str]
    ) -> httpx.Response:
        """Return the whole response, whatever its status. Cancelling closes the socket.

        `defaults` are more headers, which give way to those of every request.
        """
        headers = {**defaults, **self._headers} if defaults else self._headers
        method = "GET" if content is None else "POST"
        request = httpx.Request(
            method, url, headers=headers, content=content, extensions=_CONNECTING
        )
        # The newest connection is the likeliest to be still open.
        connection = self._idle.pop() if self._idle else self._new_connection()
        try:
            response = await connection.handle_async_request(request)
            await response.aread()
        except BaseException as error:
            await _close(connection)
            if isinstance(error, httpx.RequestError | OSError):
                raise _as_model_error(error) from None
            raise
        if self._closed:
            await _close(connection)
        else:
            self._idle.append(connection)
        return response

    async def aclose(self) -> None:
        """Close the idle connections now, and the others as their requests end."""
        self._closed = True
        while self._idle:
            await _close(self._idle.pop())

    def _new_connection(self) -> httpx.AsyncHTTPTransport:
        return httpx.AsyncHTTPTransport(
            verify=self._tls, limits=_LIMITS, proxy=self._proxy, socket_options=_KEEP_ALIVE
        )


def proxy_for(url: httpx.URL) -> str | None:
    """Return the proxy that the environment names for `url`. Loopback never has one."""
    if _is_loopback(url.host):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _proxy_secrets(proxy: httpx.URL) -> list[str]:
    token = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
    return [proxy.password or proxy.username, token] if proxy.userinfo else []


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _tls_context(url: httpx.URL) -> ssl.SSLContext:
    if url.scheme == "http":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Unused, so skip reading certificates.
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise ModelUnavailable(
            f"cannot read the TLS certificates ({error}). Check SSL_CERT_FILE and SSL_CERT_DIR."
        ) from None


def _raise_open_file_limit() -> None:
    """Raise the limit on open files, since a busy run holds more than the usual 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_OPEN_FILES:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft == resource.RLIM_INFINITY or soft >= allowed:
            return
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return


async def _close(connection: httpx.AsyncHTTPTransport) -> None:
    with trio.CancelScope(shield=True):
        await connection.aclose()


def _as_model_error(error: Exception) -> ModelError:
    cause = _root_cause(error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ModelUnavailable(
            f"its certificate is not trusted ({cause.verify_message}). "
            "For a private authority, set SSL_CERT_FILE."
        )
    if isinstance(cause, ssl.SSLError) and "WRONG_VERSION_NUMBER" in str(cause):
        return ModelUnavailable("it does not speak TLS. Try http:// in the URL.")
    why = str(cause) or type(cause).__name__
    if isinstance(error, httpx.ProxyError) and why.startswith(("403", "407")):
        return ModelUnavailable(f"the proxy refuses ({why}). Check HTTPS_PROXY and NO_PROXY.")
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return TransientError(f"cannot connect ({why}); check the base URL, and that it is up")
    return TransientError(f"the exchange broke off ({why})")


def _root_cause(error: BaseException) -> BaseException:
    """Return the system's own error, if any, since httpx's wrappers often have no message."""
    found = error
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, OSError):
            found = link
        if isinstance(link, BaseExceptionGroup):
            link = link.exceptions[0]
        else:
            link = link.__cause__ or link.__context__
    return found


# Rate limits, as a server reports them in its headers


_OPENAI, _ANTHROPIC = "x-ratelimit-{field}-{kind}", "anthropic-ratelimit-{kind}-{field}"
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|d|$)")
_USUAL_WINDOW = 60.0


def reported_limits(headers: Mapping[str, str]) -> dict[str, ReportedLimit]:
    return {kind: said for kind in KINDS if (said := _reported_limit(headers, kind))}


def _reported_limit(headers: Mapping[str, str], kind: str) -> ReportedLimit | None:
    # Anthropic's joint figure only restates its two others.
    for name in (_OPENAI,) if kind == "tokens" else (_OPENAI, _ANTHROPIC):
        try:
            limit = float(headers[name.format(field="limit", kind=kind)])
            remaining = float(headers[name.format(field="remaining", kind=kind)])
        except (KeyError, ValueError):
            continue
        if 0 < limit < math.inf and 0 <= remaining <= limit:  # some servers say -1
            reset = _duration(headers.get(name.format(field="reset", kind=kind), ""))
            used = limit - remaining
            rate = used / reset if used and reset else limit / _USUAL_WINDOW
            return ReportedLimit(limit, remaining, rate)
    return None


def _duration(text: str) -> float | None:
    """Read a duration such as `12ms` or `6m0s`. A date is too coarse to give a rate."""
    if _DURATION.sub("", text):
        return None
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(text))
    return seconds if seconds <= _SECONDS["d"] else None
