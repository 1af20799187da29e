"""`flashevolve report` and `flashevolve export`: write a run to files."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from flashevolve._util.text import count, encodable, visible
from flashevolve.algorithm import PromptFile, algorithm_of
from flashevolve.cli.answer import Answer
from flashevolve.cli.progress import diagnostics_as_notes
from flashevolve.cli.summary import additions, require_search
from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError
from flashevolve.log.files import save
from flashevolve.pool import Artifact
from flashevolve.report import exports
from flashevolve.report.page import HEADER, page
from flashevolve.report.run import Run, read
from flashevolve.scoring import held_out
from flashevolve.values import Json

# The byte-order mark tells a spreadsheet that the file is UTF-8.
_TABLES = {".csv": (exports.as_csv, "utf-8-sig"), ".jsonl": (exports.as_jsonl, "utf-8")}
_NOT_TEXT = (*_TABLES, ".tsv", ".xlsx", ".parquet")


@diagnostics_as_notes()
def report(options: argparse.Namespace) -> Answer:
    if options.output == "-":
        raise ConfigError("a report does not go to stdout. Give -o the name of a file.")
    given = (Path(folder).expanduser() for folder in (options.folder, *options.others))
    folders = {folder.resolve(): folder for folder in given}.values()
    runs = _named([_with_extras(_search_in(folder)) for folder in folders])
    path = Path(options.output or runs[0].folder / "report.html").expanduser()
    fields = {"runs": [str(run.folder) for run in runs]}
    content, opening = page(runs).encode(), HEADER.encode()
    return _saved(path, content, lambda old: old.startswith(opening), "the report", fields)


def export(options: argparse.Namespace) -> Answer:
    path = None if options.output in (None, "-") else Path(options.output).expanduser()
    if options.history and path and path.suffix.lower() not in _TABLES:
        raise ConfigError(f"cannot tell the format of {path}. End its name in .csv or .jsonl.")
    if not options.history and path and path.suffix.lower() in _NOT_TEXT:
        raise ConfigError(
            f"{path} names a table. Add --history for one as .csv or .jsonl, or write the best "
            "artifact as .txt or .json."
        )
    run = _search_in(options.folder).choosing(options.member)
    return _history(run, path) if options.history else _best(run, path, options)


def _search_in(folder: str | Path) -> Run:
    run = read(folder)
    require_search(run.began.notes, folder)
    return run


def _history(run: Run, path: Path | None) -> Answer:
    rows = exports.history(run)
    if path is None:
        return Answer(exports.as_csv(rows).removesuffix("\n"), {"history": rows})
    write, encoding = _TABLES[path.suffix.lower()]
    content, what = write(rows).encode(encoding), count(len(rows), "row")
    return _saved(path, content, exports.is_history, what, {"rows": len(rows)})


def _best(run: Run, path: Path | None, options: argparse.Namespace) -> Answer:
    best, program = run.best, algorithm_of(run.began.notes).exported(run.best, run.models)
    text = program or exports.as_text(best.artifact)
    fields = {"best": text, "components": dict(best.artifact), "member": best.serial}
    fields["best_score"] = run.result_format.shown(run.result.best_score)
    by_component = path is not None and path.suffix.lower() == ".json"
    if best is run.seed and run.chosen is None:
        note("This is the seed: nothing has beaten it.")
    if program and not by_component:
        return _program(text, path, f"member {best.serial}", fields, options.overwrite)
    if not by_component and (path or not options.json):
        _warn_of_losses(run, encodable(text) if path else visible(text))
    if path is None:
        return Answer(text, fields)
    file = PromptFile.in_notes(run.began.notes)

    def write(artifact: Artifact) -> str:
        if by_component:
            return exports.as_json(artifact)
        return file.holding(exports.as_text(artifact)) if file else exports.as_text(artifact)

    # A file that holds the seed is more likely the user's own than an export.
    earlier = {encodable(write(member.artifact)).encode() for member in run.members[1:]}
    content = encodable(write(best.artifact)).encode()
    what = f"member {best.serial}"
    try:
        return _saved(path, content, lambda old: options.overwrite or old in earlier, what, fields)
    except ConfigError as error:
        advice = " --overwrite replaces it." * ("left alone" in str(error))
        raise ConfigError(f"{error}{advice}") from None


def _program(
    text: str, path: Path | None, what: str, fields: dict[str, Json], overwrite: bool
) -> Answer:
    """Write an exported program. Its text up to the first colon marks it as an export."""
    if path is None:
        return Answer(text, fields)
    mark = text.partition(":")[0].encode()
    return _saved(path, text.encode(), lambda old: overwrite or old.startswith(mark), what, fields)


def _warn_of_losses(run: Run, written: str) -> None:
    if len(run.best.artifact) > 1:
        note(f"Joining {len(run.best.artifact)} components. -o FILE.json keeps them apart.")
    if written != exports.as_text(run.best.artifact):
        note("Some characters are escaped or changed here. -o FILE.json keeps the exact text.")


def _saved(
    path: Path, content: bytes, is_ours: Callable[[bytes], bool], what: str, fields: dict[str, Json]
) -> Answer:
    replaced = save(path, content, is_ours)
    text = f"Wrote {what} to {path}{', in place of an earlier one' * replaced}"
    return Answer(text, {"path": str(path), "bytes": len(content), "replaced": replaced, **fields})


def _with_extras(run: Run) -> Run:
    """Add the held-out scores, and the lists of records in the algorithm's summary as tables."""
    tested = held_out.recorded(run.began.notes, run.result)
    fields = additions(run.result, run.began.notes, tested)[1]
    tables = {name: value for name, value in fields.items() if _is_table(value)}
    folders = [each.run_dir for each in tested.scorings if each.run_dir] if tested else []
    scorings = {folder: read(folder) for folder in dict.fromkeys(folders)}
    return attrs.evolve(
        run, tables=tables, held_out=tested, scorings=[scorings[f] for f in folders]
    )


def _is_table(value: Json) -> bool:
    return isinstance(value, list) and {dict} == set(map(type, value))


def _named(runs: Sequence[Run]) -> list[Run]:
    """Name runs by their paths where their folders have the same name."""
    uses = Counter(run.name for run in runs)
    return [attrs.evolve(r, name=str(r.folder)) if uses[r.name] > 1 else r for r in runs]
