"""What every reader returns: named columns, and records that know where they came from."""

from collections.abc import Iterable

import attrs


@attrs.frozen
class Record:
    """`position` reads like "line 7". `cells` may lack the columns that were left empty."""

    position: str
    cells: dict[str, object]


@attrs.frozen
class Table:
    """`columns` repeats a name when the file does."""

    source: str
    columns: tuple[str, ...]
    records: list[Record]
    warnings: tuple[str, ...] = ()


def excerpt(text: str, length: int = 40) -> str:
    """Quote a file's text in a message: short, and with control characters escaped."""
    return repr(text if len(text) <= length else text[:length] + "…")


def listing(items: Iterable[str], most: int = 30) -> str:
    everything = list(items)
    shown, hidden = ", ".join(everything[:most]), len(everything) - most
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown
