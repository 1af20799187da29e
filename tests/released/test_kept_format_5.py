"""A log with what format 5 added: a search that was paused, steered, unpaused and shut down.

It must never be regenerated.
"""

import shutil
from datetime import UTC, datetime
from pathlib import Path

import quiz

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.log.codec import FORMAT, Encoder

KEPT = Path(__file__).parent / "format_5"


def test_every_format_has_a_kept_run_that_opens(tmp_path):
    for number in range(1, FORMAT + 1):
        name = f"format_{number}"  # it is copied, since a reader may save an index
        folder = fe.RunFolder(shutil.copytree(KEPT.with_name(name), tmp_path / name))
        assert f'"format":{number}}}' in (folder.run_dir / "events.jsonl").read_text()[:40]
        assert folder.status().stop_reason == folder.result().stop_reason
        assert {record.written is None for record in folder.records()} == {number < 5}


def test_it_reads_and_is_written_the_same():
    records, encode = list(fe.RunFolder(KEPT).records()), Encoder().encode
    kinds = {type(event) for record in records for event in record.events}
    assert kinds >= {ev.Unpaused, ev.Hinted, ev.Vetoed, ev.Withdrawn}
    assert records[0].written == datetime(2027, 1, 2, 19, 17, 27, 922000, UTC)
    lines = [encode(record.events, record.written.timestamp()) for record in records]
    assert lines == (KEPT / "events.jsonl").read_bytes().splitlines(keepends=True)[1:]


def test_a_host_adopts_it(tmp_path):
    def load(run_dir):
        return fe.Job.load(run_dir, models=dict.fromkeys(("task", "reflection"), quiz.model))

    folder = fe.RunFolder(shutil.copytree(KEPT, tmp_path / "run"))
    assert (folder.status().status, folder.result().metric_calls) == ("waiting", 48)
    with fe.Host(tmp_path, load=load):
        quiz.until(lambda: folder.status().status == "finished")
    assert folder.result().best_score > 0
    assert "rule 00" not in folder.result().best["prompt"]
