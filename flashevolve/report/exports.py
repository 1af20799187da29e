"""The best artifact and the history, as the text of a file."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Sequence
from typing import TypeAlias

from flashevolve._util.text import encodable, visible
from flashevolve.history.stories import Story
from flashevolve.ledger.state import SEED_ITEM
from flashevolve.pool import Artifact
from flashevolve.report.run import Run

Cell: TypeAlias = str | float | bool | None
Row: TypeAlias = dict[str, Cell]

COLUMNS = (
    "item", "kind", "fate", "reason", "member", "score", "best", "parents", "origin", "sources",
    "gap", "verdict", "began", "ended", "metric_calls", "tokens", "cost",
)  # fmt: skip

_FORMULA_SIGNS = tuple("=+-@＝＋－＠")


def as_text(artifact: Artifact) -> str:
    return "\n\n".join(artifact.values())


def as_json(artifact: Artifact) -> str:
    return json.dumps(dict(artifact), indent=2) + "\n"


def history(run: Run) -> list[Row]:
    """Return a row for each item, with the same keys in each."""
    components = _components(run)
    return [
        {
            **dict(zip(COLUMNS, _cells(run, story), strict=True)),
            **{f"text.{name}": (story.artifact or {}).get(name) for name in components},
        }
        for story in run.stories.values()
    ]


def _components(run: Run) -> list[str]:
    artifacts = (run.seed.artifact, *(story.artifact or {} for story in run.stories.values()))
    return list(dict.fromkeys(name for artifact in artifacts for name in artifact))


def _cells(run: Run, story: Story) -> tuple[Cell, ...]:
    judged = run.verdicts.get(story.item)
    member = None if story.member is None else run.result.pool[story.member]
    last = story.steps[-1][0] if story.steps else story.began
    return (
        story.item,
        _kind(story),
        story.fate,
        story.reason,
        story.member,
        run.result_format.shown(member.mean) if member and member.scores else None,
        story.member == run.best.serial,
        " ".join(map(str, story.parents)),
        story.origin,
        " ".join(map(str, story.sources)),
        judged.gap if judged else None,
        judged.verdict if judged else None,
        story.began,
        None if story.fate == "unfinished" else last,
        story.metric_calls,
        story.tokens,
        story.cost,
    )


def _kind(story: Story) -> str:
    if story.item == SEED_ITEM:
        return "seed"
    return "repair" if story.sources else "proposal" if story.proposal or story.stale else "other"


def as_csv(rows: Sequence[Row]) -> str:
    out = io.StringIO()
    # Quoted, or a spreadsheet that splits at semicolons would find formulas inside a text.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_inert, rows[0] if rows else COLUMNS))
    writer.writerows(map(_inert, row.values()) for row in rows)
    return out.getvalue()


def _inert(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    text = visible(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_SIGNS) or text[:1] == "\t" else text


def as_jsonl(rows: Sequence[Row]) -> str:
    """Write a JSON line for each row. Lone surrogates are spelled out, as pandas refuses them."""

    def whole(cell: Cell) -> Cell:
        return encodable(cell) if isinstance(cell, str) else cell

    lines = (json.dumps({encodable(k): whole(v) for k, v in row.items()}) for row in rows)
    return "".join(f"{line}\n" for line in lines)


def is_history(content: bytes) -> bool:
    """Say whether `as_csv` or `as_jsonl` wrote a file that starts with these bytes."""
    line = content.decode("utf-8-sig", "replace").partition("\n")[0]
    if line.startswith(as_csv([]).rstrip()):
        return True
    return line.startswith('{"item": ') and all(f'"{name}": ' in line for name in COLUMNS)
