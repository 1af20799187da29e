"""HTML in which every string is text unless `tag` made it."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from flashevolve._util.text import visible


class Html(str):
    """Markup. Any operation on it gives a plain string again, which would be escaped."""


Content: TypeAlias = "str | Iterable[Content] | None"


def join(*children: Content) -> Html:
    return Html("".join(map(_rendered, children)))


def _rendered(child: Content) -> str:
    if isinstance(child, Html):
        return child
    if isinstance(child, str):
        return html.escape(visible(child), quote=False)
    return "" if child is None else join(*child)


def tag(name: str, /, *children: Content, **attributes: str | float | None) -> Html:
    """Make an element: `"p.note"` is a `p` of the class `note`. None omits an attribute."""
    name, *classes = name.split(".")
    listed = "".join(
        f' {key.replace("_", "-")}="{html.escape(visible(str(value)))}"'
        for key, value in {"class": " ".join(classes) or None, **attributes}.items()
        if value is not None
    )
    return Html(f"<{name}{listed}>{join(*children)}</{name}>")


def note(*children: Content) -> Html:
    return tag("p.note", *children)


def text_block(*children: Content) -> Html:
    # Not a `pre`, which would swallow a leading line feed.
    return tag("div.text", *children)


def table(head: Sequence[str], rows: Iterable[Sequence[Content]], *, labels: int = 1) -> Html:
    """Make a table whose columns after the first `labels` hold numbers."""

    def line(cell: str, cells: Sequence[Content]) -> Html:
        return tag("tr", (tag(cell + ".number" * (n >= labels), c) for n, c in enumerate(cells)))

    body = tag("tbody", (line("td", row) for row in rows))
    return tag("div.scroll", tag("table", tag("thead", line("th", head)), body))


def fitting(parts: Iterable[Html], room: int) -> list[Html]:
    """Return the first parts, up to `room` bytes, without rendering the rest."""
    kept = []
    for part in parts:
        room -= len(part.encode())
        if room < 0:
            break
        kept.append(part)
    return kept
