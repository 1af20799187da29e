"""Turns a run into files: its winner, which is kept in its folder, and its history as a table."""

from __future__ import annotations

import contextlib
import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from flashevolve._util.text import encodable, visible
from flashevolve.algorithm import algorithm_of, text_and_diff
from flashevolve.history.result_format import ResultFormat
from flashevolve.history.stories import Story
from flashevolve.ledger.state import SEED_ITEM
from flashevolve.log.files import keep_winner_files
from flashevolve.pool import Artifact
from flashevolve.report.run import RunRecord
from flashevolve.result import Result
from flashevolve.rows.prompt_files import as_messages
from flashevolve.rows.row import EXAMPLES, as_sent, turns_in
from flashevolve.rows.tools import is_component
from flashevolve.values import Json

Cell: TypeAlias = str | float | bool | None
Row: TypeAlias = dict[str, Cell]

COLUMNS = (
    "item", "kind", "fate", "reason", "member", "score", "best", "parents", "origin", "sources",
    "gap", "verdict", "began", "ended", "metric_calls", "tokens", "cost",
)  # fmt: skip

_FORMULA_SIGNS = tuple("=+-@＝＋－＠")


def as_text(artifact: Artifact) -> str:
    """Join a candidate's components. Messages and tools are named, since they are sent apart."""
    artifact = as_sent(artifact)
    if turns_in(artifact) or any(map(is_component, artifact)):
        return "\n\n".join(f"[{name}]\n{text.strip()}" for name, text in artifact.items())
    return "\n\n".join(artifact.values())


def as_json(artifact: Artifact) -> str:
    """Write a candidate by component or, if it has worked examples, as the messages to send."""
    if EXAMPLES in artifact and turns_in(as_sent(artifact)):
        return as_messages(artifact)
    return json.dumps(dict(artifact), indent=2) + "\n"


def write_winner(result: Result, notes: Json) -> list[str]:
    """Bring the winner's files up to date, and return a warning for each that could not be."""
    folder, files = result.run_dir, _winner_files(result, notes)
    if not folder or not folder.is_dir():
        return []
    return keep_winner_files(folder, files, lambda: text_and_diff(result, notes))


def existing_files(result: Result, notes: Json) -> list[Path]:
    """Return the paths of those of the winner's files that are there and up to date."""
    found = []
    for name, content in _winner_files(result, notes).items():
        path = Path(result.run_dir or "", name)
        with contextlib.suppress(OSError):
            if path.is_file() and path.read_bytes() == content:
                found.append(path)
    return found


def _winner_files(result: Result, notes: Json) -> dict[str, bytes]:
    form = ResultFormat.in_notes(notes)
    if not result.run_dir or form.winner(result.pool) is result.pool.members[0]:
        return {}
    texts = algorithm_of(notes).winner_files(form.settled(result), notes)
    return {name: encodable(text).encode() for name, text in texts.items()}


def history(run: RunRecord) -> list[Row]:
    """Return a row for each item, with the same keys in each."""
    components = _components(run)
    return [
        {
            **dict(zip(COLUMNS, _cells(run, story), strict=True)),
            **{f"text.{name}": (story.artifact or {}).get(name) for name in components},
        }
        for story in run.stories.values()
    ]


def _components(run: RunRecord) -> list[str]:
    artifacts = (run.seed.artifact, *(story.artifact or {} for story in run.stories.values()))
    return list(dict.fromkeys(name for artifact in artifacts for name in artifact))


def _cells(run: RunRecord, story: Story) -> tuple[Cell, ...]:
    judged = run.verdicts.get(story.item)
    member = None if story.member is None else run.result.pool[story.member]
    last = story.steps[-1][0] if story.steps else story.began
    return (
        story.item,
        _kind(story),
        story.fate,
        story.reason,
        story.member,
        run.form.shown(member.mean) if member and member.scores else None,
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
