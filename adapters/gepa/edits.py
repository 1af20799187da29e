"""Changes to an instruction, line by line, so that they can be moved to a newer one."""

from __future__ import annotations

from collections.abc import Iterable

import attrs


def lines_of(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


@attrs.frozen
class Edit:
    """How `text` differs from the `base` that it was written against."""

    base: str
    text: str

    @property
    def added(self) -> list[str]:
        old = set(lines_of(self.base))
        return [line for line in lines_of(self.text) if line not in old]

    @property
    def is_rewrite(self) -> bool:
        """Whether most of the base is gone, so that the added lines do not stand alone."""
        old, new = lines_of(self.base), set(lines_of(self.text))
        return 2 * sum(len(line) for line in old if line in new) <= sum(map(len, old))


def patch(text: str, add: Iterable[str], remove: Iterable[str] = ()) -> str:
    """Lines that are already there are not added again."""
    gone = set(remove)
    kept = [line for line in text.split("\n") if line.strip() not in gone]
    present = {line.strip() for line in kept}
    new = [line for line in dict.fromkeys(add) if line not in present]
    return "\n".join(kept + new).strip("\n")
