"""A hint reaches later reflections, and a vetoed edit is in nothing that comes after its veto."""

import pytest
import topics
from topics import RULES, SEED, fenced, hinted, shown_prompt

from flashevolve import History, RunFolder
from flashevolve import events as ev
from flashevolve.adapters.gepa import optimize, prepare
from flashevolve.errors import NotTaken
from flashevolve.ledger.ledger import Ledger
from flashevolve.log.files import Cursor, Memory, Writer
from flashevolve.search.edits import Change, Edit, Veto
from flashevolve.testing import simulate


def long_winded(messages):
    return topics.solver(messages) + " indeed" * 1500


def stubborn(request):
    """Asks for a rule whenever a row fails for lack of it, and keeps all that a merge is shown."""
    prompt = shown_prompt(request)
    merged = [rule for rule in RULES if rule in request and rule not in prompt]
    return fenced(prompt, *(hinted(request) or merged))


def job_of(**arguments):
    call = {"reflection_lm": stubborn, "max_metric_calls": 700, "search": "lessons"}
    return prepare(**topics.CALL | call | arguments)


def with_request(job, log, request):
    """Return a log with a request as its next record, or raise the refusal."""
    ledger, cursor = Ledger(job.workflow), Cursor(storage := Memory(log))
    for record in cursor.records():
        ledger.restore(record)
    if refusal := ledger.refusal(request):
        raise NotTaken(refusal, "running")
    Writer(cursor).append(record := ledger.decide(request, ledger.state.time))
    assert ledger.error is None
    return bytes(storage.data), ledger, record


def first_edit_with(rule, run):
    """Return the id of the first edit that adds a rule, and the record that proposes it."""
    for event in run.events:
        if isinstance(event, ev.Finished) and event.stage == "propose" and event.work:
            for edit in event.work[0].data["edits"]:
                if rule in edit["added"]:
                    return edit["id"], event.record
    raise AssertionError("no reflection proposed it")


SETTINGS = [
    {},
    {"staleness": "sync"},
    {"task_lm": long_winded},
    {"task_lm": long_winded, "staleness": "full"},
    {"valset": topics.CALL["trainset"]},
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_veto_holds_whenever_it_comes(settings):
    job = job_of(**settings)
    whole = simulate(job)
    rule = whole.result.best["prompt"].split("\n")[1]
    id, proposed = first_edit_with(rule, whole)
    turns = (ev.Ended, ev.PoolRead, ev.Stopped)
    places = sorted({x.record + 1 for x in whole.events if isinstance(x, turns)})
    places = [place for place in places if place > proposed]
    for place in {*places[:3], *places[:: len(places) // 3], places[-1]}:
        log, ledger, _ = with_request(job, whole.cut(place), ev.Vetoed(id))
        assert all(rule not in member.artifact["prompt"] for member in ledger.state.pool.members)
        assert ledger.state.pool.best in ledger.state.pool.members
        run = simulate(job, resume=log, seed=place)
        later = [event for event in run.events if event.record > place]
        assert not [event for event in later if isinstance(event, ev.Failed)]
        joined = [x.member for x in later if isinstance(x, ev.Amended | ev.Committed)]
        assert all(rule not in member.artifact["prompt"] for member in joined)
        begun = {event.item for event in later if isinstance(event, ev.Started)}
        calls = [x for x in later if isinstance(x, ev.ModelCalled) and x.item in begun and x.charge]
        assert all(rule not in call.request["messages"][0]["content"] for call in calls)
        others = [SEED, *(each for each in RULES if each != rule)]
        assert sorted(run.result.best["prompt"].split("\n")) == sorted(others), place
        assert run.replay().unchecked == ()


def test_the_edits_that_a_veto_takes_with_it_come_back_without_a_reflection(tmp_path):
    whole = simulate(job_of())
    rule = whole.result.best["prompt"].split("\n")[1]
    id, _ = first_edit_with(rule, whole)
    job = job_of(reflection_lm=lambda request: "NO EDITS")
    log, ledger, record = with_request(job, whole.log, ev.Vetoed(id))
    assert any(isinstance(event, ev.Withdrawn) for event in record)
    assert ledger.state.pool.best.artifact == {"prompt": SEED}
    run = simulate(job, resume=log)
    assert sorted(run.result.best["prompt"].split("\n")) == sorted({SEED, *RULES} - {rule})
    assert all("has rejected an edit" in x and rule in x for x in topics.requests(run))
    run.save(tmp_path)
    edits = {edit.id: edit for edit in History(tmp_path).edits()}
    assert (edits[id].status, edits[id].reason) == ("dropped", "It was vetoed.")
    assert sum(edit.status == "kept" for edit in edits.values()) == len(RULES) - 1
    assert History(tmp_path).result(at=run.result.pool.version).vetoes == (id,)


def test_gepas_result_and_callbacks_leave_out_what_was_vetoed(tmp_path):
    vetoed, seen = [], []

    def vetoing(request):
        if kept := [x for x in History(tmp_path).edits() if x.status == "kept" and not vetoed]:
            RunFolder(tmp_path).veto(kept[0].id)
            vetoed.append(kept[0].added)
        return stubborn(request)

    class Watcher:
        def on_optimization_end(self, event):
            seen.extend(event["final_state"].program_candidates)

    call = {"reflection_lm": vetoing, "max_metric_calls": 700, "staleness": "sync"}
    result = optimize(
        **topics.CALL | call, search="lessons", callbacks=[Watcher()], run_dir=tmp_path
    )
    assert result.candidates == seen and len(seen) > 1
    assert all(vetoed[0] not in each["prompt"] for each in seen)


def rewording(request):
    """Merges in other words, which a veto on the first ones cannot know."""
    prompt = shown_prompt(request)
    if hinted(request):
        return fenced(prompt, *hinted(request))
    numbers = [n for n, x in enumerate(RULES) if f"writes:\n```\n{x}" in request]
    return fenced(prompt, *(f"{topics.nonsense(n, 5)} rule-{n}." for n in numbers))


def test_a_veto_on_an_edit_that_is_being_reworded_holds_or_names_the_new_ones():
    job = job_of(task_lm=long_winded, reflection_lm=rewording)
    whole = simulate(job)
    end = next(x for x in whole.events if isinstance(x, ev.Finished) and x.stage == "repair")
    old, *_ = (each for each in end.work[0].data["edits"] if each["status"] == "dropped")
    log, *_ = with_request(job, whole.cut(end.record), ev.Vetoed(old["id"]))
    best = simulate(job, resume=log).result.best["prompt"]
    assert old["added"][-8:-2] not in best and best.count("rule-") == len(RULES) - 1
    with pytest.raises(NotTaken, match=f"merged.*{end.work[0].data['proposed'][0]['id']}"):
        with_request(job, whole.cut(end.record + 1), ev.Vetoed(old["id"]))


def test_a_hint_reaches_the_reflections_that_start_after_it_and_no_call_is_repeated():
    job = job_of()
    whole = simulate(job)
    calls = (x for x in whole.events if isinstance(x, ev.ModelCalled))
    first = next(call for call in calls if call.request["model"] == "reflection")
    log, *_ = with_request(job, whole.cut(first.record + 1), ev.Hinted("Use the passive."))
    run = simulate(job, resume=log)
    assert topics.requests(run) and all("asks: Use the passive." in x for x in topics.requests(run))
    ended = next(x for x in run.events if isinstance(x, ev.Finished) and x.item == first.item)
    again = (x for x in run.events[: run.events.index(ended)] if isinstance(x, ev.ModelCalled))
    assert [call for call in again if call.item == first.item] == [first]
    assert run.result.hints == ("Use the passive.",) and run.replay().unchecked == ()


@pytest.mark.parametrize(
    ("sent", "refusal"),
    [
        (ev.Hinted(" \n"), "some text"),
        (ev.Hinted(None), "some text"),
        (ev.Hinted("x" * 4001), "4,001 characters"),
        (ev.Hinted("Use sk-" + "a1B2" * 10), "a key"),
        (ev.Vetoed("2001"), "whole number"),
        (ev.Vetoed(12), "no edit 12"),
    ],
)
def test_a_bad_request_is_refused(sent, refusal):
    job = job_of(max_metric_calls=30)
    with pytest.raises(NotTaken, match=refusal):
        with_request(job, simulate(job).cut(3), sent)


def edit(removed, added):
    return Edit(component="prompt", changes=(Change(removed, added),))


LONG = "Always give the total in euros, and round it to whole cents."
OWN = "Read the ticket with care, and then name the one queue that suits it best of all."


@pytest.mark.parametrize(
    ("vetoed", "again", "is_covered"),
    [
        (("", LONG), ("", f"Be kind.\n- **{LONG.upper()}**"), True),
        (("", LONG), ("", LONG.replace("and round", "then round")), True),
        (("", LONG), ("", "Give the date in full, with the year."), False),
        (("", f"Rules:\n{LONG}"), ("", "Rules:\nName the sender of each ticket."), False),
        (("", "Be brief."), ("", "Be brief. Be kind."), True),
        (("", "Be brief."), ("", "Be brief about the weather."), False),
        ((OWN, ""), (f"Hello. {OWN}", "Hello."), True),
        ((OWN, ""), (OWN, f"{OWN} Be kind."), False),
        ((OWN, OWN.replace("care", "speed")), (OWN, OWN.replace("suits", "fits")), False),
        ((OWN, f"{OWN} {LONG}"), (OWN, f"{OWN} Name the sender of each ticket."), False),
    ],
)
def test_a_veto_knows_its_edit_again_and_spares_others(vetoed, again, is_covered):
    assert Veto.on(edit(*vetoed), [OWN]).covers(edit(*again)) is is_covered
