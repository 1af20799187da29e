"""`flashevolve replay`: checks a run and its held-out scorings against the code."""

from __future__ import annotations

import argparse
from pathlib import Path

from flashevolve.cli.answer import Answer
from flashevolve.cli.terminal import note
from flashevolve.errors import ReplayDiverged
from flashevolve.log.files import LOG_NAME
from flashevolve.runtime import replaying
from flashevolve.scoring.held_out import FOLDER
from flashevolve.values import plain


def replay(options: argparse.Namespace) -> Answer:
    run_dir = Path(options.folder).expanduser()
    logs = sorted(run_dir.glob(f"{FOLDER}/*/{LOG_NAME}"))
    # A kill can leave a scoring's log without its first record.
    scorings = [log.parent for log in logs if log.read_bytes().count(b"\n") > 1]
    records = calls = 0
    unchecked: list[str] = []
    for folder in (run_dir, *scorings):
        try:
            replayed = replaying.replay(folder)
        except ReplayDiverged as error:
            fields = {"agrees": False, "run_dir": str(folder), **plain(vars(error))}
            return Answer("", fields, 1, f"{folder} does not replay: {error}")
        records, calls = records + replayed.records, calls + replayed.calls
        unchecked += replayed.unchecked
    for name in unchecked:
        note(f"warning: {name} could not be loaded, so its recorded verdicts were used.")
    return Answer(
        f"The code agrees with all {records:,} records, which hold {calls:,} calls.",
        {"agrees": True, "records": records, "calls": calls, "unchecked": unchecked},
    )
