"""Edits are folded from the log, and only the winner's are shown as kept."""

import attrs
from editing import SEED, editing_job

import flashevolve as fe
from flashevolve import Item
from flashevolve import events as ev
from flashevolve.history.edits import TrialRecord
from flashevolve.history.index import Index
from flashevolve.history.stories import stories
from flashevolve.log import codec
from flashevolve.log.files import File
from flashevolve.testing import simulate


def outcomes(edits):
    return [(edit.status, edit.reason) for edit in edits]


def test_only_the_winners_edits_are_kept(tmp_path):
    simulate(editing_job()).save(tmp_path)
    edits = fe.History(tmp_path).edits()
    assert outcomes(edits) == [
        ("kept", "It helped."),
        ("dropped", "It did harm."),
        ("dropped", "The winner does not have it."),
    ]
    assert edits[1].trial == TrialRecord(rows=4, better=0, worse=2, edits=3)
    assert (edits[0].removed, edits[0].added) == ("", "\nRefunds are billing.")


def test_an_edit_that_passed_waits_while_the_run_goes_on(tmp_path):
    simulate(editing_job()).save(tmp_path)
    assert [edit.status for edit in fe.History(tmp_path).edits(at=0)] == ["waiting"]


def test_an_edit_goes_with_a_proposal_that_the_ledger_discards(tmp_path):
    simulate(editing_job((("Be brief.", 0.5), ("Be brief.", 0.5)))).save(tmp_path)
    assert outcomes(fe.History(tmp_path).edits()) == [
        ("kept", "It helped."),
        ("dropped", "Its proposal was discarded (repeats an earlier artifact)."),
    ]


def test_the_index_holds_the_edits(tmp_path, monkeypatch):
    monkeypatch.setattr(codec, "SEGMENT_RECORDS", 12)
    simulate(editing_job(tuple((f"Rule {n}.", n / 30) for n in range(30)))).save(tmp_path)
    from_the_log = fe.History(tmp_path).edits()
    assert len(Index(File(tmp_path)).load().listing.edits) > 20
    assert fe.History(tmp_path).edits() == from_the_log
    assert [edit.id for edit in from_the_log if edit.status == "kept"] == [29]


@attrs.frozen(kw_only=True)
class Noting(fe.Workflow):
    data: dict

    def stages(self):
        return [fe.Stage(self.validate)]

    def admit(self, state, opening):
        return None

    async def validate(self, ctx, item):
        return fe.Commit({0: 1.0}, self.data)


def edits_of(data, folder):
    simulate(fe.Job(Noting(seed={"prompt": SEED}, data=data), {})).save(folder)
    return fe.History(folder).edits()


def test_other_uses_of_the_keys_are_no_edits(tmp_path):
    data = {"edits": [["a", "b"], {"id": 1}, None], "kept": [[1]], "lessons": 3}
    assert edits_of(data, tmp_path) == []


def test_an_earlier_releases_lessons_are_kept_edits_without_figures(tmp_path):
    texts = ["- Refunds are billing.", "(removed) Shout."]
    lessons = [{"component": "prompt", "text": t, "gain": 0.2, "error": 0.1} for t in texts]
    added, removed = edits_of({"lessons": lessons}, tmp_path)
    assert (added.summary, added.added, added.status) == ("Refunds are billing.", texts[0], "kept")
    assert (removed.removed, removed.added, removed.trial) == ("Shout.", "", None)


def test_a_trial_that_passed_says_so_though_its_candidate_had_joined_the_pool_already():
    edit = fe.EditRecord(id=1, component="prompt", summary="Be brief", status="kept")
    trial = TrialRecord(rows=4, better=3, worse=0)
    record = attrs.asdict(attrs.evolve(edit, reason="Its trial raised the score.", trial=trial))
    figures = "3 of 4 rows got better, and 0 worse"
    finished = ev.Finished(1, "trial", reason=figures, data={"edits": [record]}, done=True)
    story = stories([ev.Queued(Item(1, "trial")), finished, ev.Dropped(1, figures)])[1]
    assert (story.fate, story.reason) == ("done", f"{figures}. Its trial raised the score.")
