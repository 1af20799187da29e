"""The drop-in on the lesson search: when it is chosen, and what its users are told."""

import collections
import json
import pickle
import re
import sys
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import lessons
import pytest
from lessons import adding_lessons as reflector
from scripted import Recorder

import flashevolve as fe
from flashevolve.adapters import gepa as ours
from flashevolve.adapters.gepa import EvaluationBatch, Image, optimize, prepare
from flashevolve.adapters.gepa.paper.workflow import Gepa
from flashevolve.data import Judge
from flashevolve.errors import ConfigError, ResumeMismatch
from flashevolve.search.workflow import EditSearch
from flashevolve.testing import simulate

CALL = lessons.CALL | {"search": None, "reflection_lm": reflector, "max_metric_calls": 200}


class Topics:
    """Scores from 1 to 5, and has a picture of each row."""

    def evaluate(self, batch, candidate, capture_traces=False):
        known = [f"rule-{row % 8}" in candidate["prompt"] for row in batch]
        return EvaluationBatch(known, [1 + 4 * each for each in known], list(batch))

    def make_reflective_dataset(self, candidate, batch, components):
        shown = ((f"hint-{row % 8}", f"https://pictures.test/{row}") for row in batch.trajectories)
        return {"prompt": [{"Feedback": hint, "Plot": Image(url)} for hint, url in shown]}


ADAPTED = CALL | {"trainset": range(24), "valset": range(16), "task_lm": None, "adapter": Topics()}
ADAPTED["score_range"] = (1, 5)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"staleness": "full"},
        {"max_metric_calls": 16},
        {"reflection_minibatch_size": 4},
        {"skip_perfect_score": False},
        {"thread_safe": False},
        {"search": "lessons", "staleness": "sync"},
    ],
    ids=str,
)
def test_the_default_search_runs_unless_an_argument_needs_the_papers(change):
    assert type(prepare(**CALL | change).workflow) is EditSearch


@pytest.mark.parametrize(
    "change",
    [
        {"candidate_selection_strategy": "pareto"},
        {"batch_sampler": "epoch_shuffled"},
        {"frontier_type": "hybrid"},
        {"module_selector": "all"},
        {"use_merge": True},
        {"cache_evaluation": False},
        {"acceptance_criterion": "improvement_or_equal"},
        {"val_evaluation_policy": "full_eval"},
        {"reflection_prompt_template": "<curr_param> <side_info>"},
        {"custom_candidate_proposer": print},
        *({name: True} for name in ("trim", "sift", "speculation", "reordering", "early_stop")),
        {"control": True},
        {"proposers": 2},
        {"validators": 2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_argument_of_the_papers_search_chooses_it_or_is_refused_by_name(change):
    assert isinstance(prepare(**CALL | change).workflow, Gepa)
    with pytest.raises(ConfigError, match=f"^{next(iter(change))} belongs to the paper's search"):
        prepare(**CALL | change | {"search": "lessons"})


@pytest.mark.parametrize(
    "change",
    [{"staleness": "sync"}, ADAPTED | {"thread_safe": False}],
    ids=["sync", "whole batches"],
)
def test_a_call_that_counts_on_the_papers_way_gets_it(change):
    assert isinstance(prepare(**CALL | change).workflow, Gepa)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"search": "best"}, "search must be 'lessons' or 'paper'"),
        ({"score_range": (1, 5)}, "this metric has one"),
        (ADAPTED | {"score_range": 5}, r"score_range is \(worst, best\)"),
        (ADAPTED | {"perfect_score": 5}, "drop perfect_score"),
        ({"hint": "Be formal.", "custom_candidate_proposer": print}, "put it in your own proposer"),
        ({"write_agent_state": True}, "write_agent_state cannot apply.*flashevolve show"),
    ],
)
def test_what_cannot_apply_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        prepare(**CALL | change)


def test_callbacks_the_result_and_its_lessons_agree(tmp_path):
    recorder, threads = Recorder(), set()
    spy = SimpleNamespace(on_evaluation_end=lambda _: threads.add(threading.current_thread()))
    result = optimize(**CALL, callbacks=[recorder, spy], run_dir=tmp_path)
    assert (result.search, threads) == ("lessons", {threading.current_thread()})
    assert result.best_score == 1 > result.val_aggregate_scores[0]
    assert result.best_candidate == result.run.best

    counts = collections.Counter(name for name, _ in recorder.heard)
    assert counts["iteration_start"] == counts["iteration_end"] >= result.num_candidates - 1
    assert counts["candidate_accepted"] == result.num_candidates - 1
    assert counts["proposal_start"] == counts["proposal_end"] >= result.run.proposals > 0
    assert counts["evaluation_start"] == counts["evaluation_end"] > 0
    assert [each["candidate"] for each in recorder.of("valset_evaluated")] == result.candidates
    assert recorder.of("budget_updated")[-1]["metric_calls_used"] == result.total_metric_calls
    sizes = [len(each["scores"]) for each in recorder.of("evaluation_end")]
    assert sum(sizes) + 16 * result.num_candidates == result.total_metric_calls
    end = recorder.of("optimization_end")[0]
    assert end["best_candidate_idx"] == result.best_idx
    assert ours.GEPAResult.from_state(end["final_state"]).lessons == result.lessons

    assert len(result.lessons) == lessons.TOPICS
    for lesson in result.lessons:
        assert lesson["text"] in result.best_candidate["prompt"]
        assert lesson["gain"] is lesson["error"] is None
    assert (result.best_idx, {"full_assistant_response": "right"}) in result.best_outputs_valset[3]
    restored = ours.GEPAResult.from_dict(json.loads(json.dumps(result.to_dict())))
    assert (restored.lessons, restored.best_idx) == (result.lessons, result.best_idx)
    assert pickle.loads(pickle.dumps(result)) == result
    assert fe.replay(tmp_path).records > 0


def test_a_stopper_pauses_it_and_the_same_call_goes_on(tmp_path):
    arguments = CALL | {"run_dir": tmp_path, "search": "lessons"}
    first = optimize(**arguments, stop_callbacks=ours.MaxCandidateProposalsStopper(1))
    assert (first.run.stop_reason, first.num_candidates) == ("paused", 2)
    recorder = Recorder()
    arguments |= {"search": None, "callbacks": [recorder], "max_metric_calls": 300}
    second = optimize(**arguments, stop_callbacks=lambda state: False)
    assert (second.search, second.candidates[:2]) == ("lessons", first.candidates)
    assert second.total_metric_calls > first.total_metric_calls
    assert recorder.of("iteration_start")[0]["iteration"] == 2


def test_stoppers_that_count_choose_the_papers_search_and_the_others_do_not():
    stopped = optimize(**CALL, stop_callbacks=ours.TimeoutStopCondition(0))
    assert (stopped.search, stopped.total_metric_calls) == ("lessons", 16)
    assert optimize(**CALL, stop_callbacks=lambda state: True).search == "paper"
    by_stopper = {"max_metric_calls": None, "stop_callbacks": ours.MaxMetricCallsStopper(120)}
    capped = optimize(**CALL | by_stopper)
    assert capped.search == "lessons"
    assert capped.total_metric_calls <= 120
    assert capped.best_idx > 0
    inside = ours.CompositeStopper(ours.MaxMetricCallsStopper(120), ours.TimeoutStopCondition(1e6))
    nested = optimize(**CALL | by_stopper | {"stop_callbacks": inside})
    assert (nested.total_metric_calls <= 120, nested.best_score) == (True, capped.best_score)


def test_a_folder_of_the_papers_search_keeps_it(tmp_path):
    optimize(**CALL | {"search": "paper", "max_metric_calls": 60}, run_dir=tmp_path)
    assert isinstance(prepare(**CALL, run_dir=tmp_path).workflow, Gepa)


def test_an_adapters_range_and_images_reach_the_search(tmp_path):
    asked = []
    arguments = ADAPTED | {"reflection_lm": lambda p: asked.append(p) or reflector(p)}
    result = optimize(**arguments, run_dir=tmp_path)
    assert (result.val_aggregate_scores[0], result.best_score) == (0, 1)
    assert (result.best_idx, True) in result.best_outputs_valset[0]
    text, *images = asked[0][0]["content"]
    hinted = [
        int(topic) for topic in re.findall(r"hint-(\d+)", text["text"].partition("## Failure")[2])
    ]
    assert [int(each["image_url"]["url"].rpartition("/")[2]) % 8 for each in images] == hinted
    with pytest.raises(ResumeMismatch, match="score_range"):
        optimize(**arguments | {"score_range": (0, 5)}, run_dir=tmp_path)


def test_a_reflection_model_that_takes_no_images_is_asked_without_them():
    def reflect(prompt):
        if not isinstance(prompt, str):
            raise fe.errors.RequestRefused("no images", cause="unsupported")
        return reflector(prompt)

    with pytest.warns(UserWarning, match="takes no images"):
        run = simulate(prepare(**ADAPTED | {"reflection_lm": reflect, "search": "paper"}))
    assert run.result.best_score > 0


@pytest.mark.parametrize("search", ["lessons", "paper"])
def test_the_hint_and_the_size_cap_hold_in_both_searches(search):
    run = simulate(prepare(**CALL | {"search": search}, hint="Be formal.", max_prompt_tokens=25))
    assert all("Be formal." in prompt for prompt in lessons.prompts(run))
    assert max(map(len, lessons.candidates_run(run))) <= 4 * 25
    assert 0 < run.result.best_score < 1


def test_the_papers_search_leaves_a_kept_passage_alone():
    seed = {"prompt": "<!-- keep -->Be kind.<!-- /keep -->"}
    run = lessons.simulated(seed_candidate=seed, max_metric_calls=80)
    assert lessons.candidates_run(run) == {seed["prompt"]}
    assert any("<!-- keep -->" in reason for reason in lessons.drop_reasons(run))


@pytest.mark.parametrize("search", ["lessons", "paper"])
def test_callbacks_get_a_judges_scores_for_rows_that_fill_a_template(search):
    def judge(messages):
        score = 5 if "zebra" in messages[-1]["content"] else 2
        return json.dumps(
            {"explanation": f"hint-{len(messages[-1]['content']) % 2}", "score": score}
        )

    def solver(messages):
        asked = " ".join(message["content"] for message in messages)
        return "zebra" if "Lyon" in asked else "horse"

    rows, recorder = [{"input": "Guess.", "city": city} for city in ("Oslo", "Lyon")], Recorder()
    result = optimize(
        {"prompt": "Name an animal of {city}."},
        rows,
        task_lm=solver,
        evaluator=Judge("Is it striped?", model=judge),
        reflection_lm=lambda _: lessons.fenced("Name an animal of {city}.", "- Be bold."),
        search=search,
        max_metric_calls=30,
        callbacks=[recorder],
    )
    assert result.val_subscores[0] == {0: 0.25, 1: 1}
    assert result.best_outputs_valset[1][0] == (0, {"full_assistant_response": "zebra"})
    seen = {
        (output["full_assistant_response"], score)
        for event in recorder.of("evaluation_end")
        for output, score in zip(event["outputs"], event["scores"], strict=True)
    }
    assert {("horse", 0.25)} <= seen <= {("horse", 0.25), ("zebra", 1)}


def test_a_budget_that_leaves_room_for_nothing_says_so():
    with pytest.warns(UserWarning, match="no room to try and validate a candidate"):
        optimize(**CALL | {"max_metric_calls": 20})


def test_a_tracker_gets_the_named_best_and_a_table_of_its_lessons(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    result = optimize(**CALL | {"max_metric_calls": 100}, use_wandb=True)
    [summary] = wandb.init().__enter__().summary.update.call_args.args
    assert summary["best_candidate_idx"] == result.best_idx > 0
    tables = {tuple(c.kwargs["columns"]): c.kwargs["data"] for c in wandb.Table.call_args_list}
    kept = [list(lesson.values()) for lesson in result.lessons]
    assert tables["component", "text", "gain", "error"] == kept
    assert tables["iteration", "component", "prompt", "raw_lm_output", "proposed_text"]


@pytest.mark.parametrize("task", [{}, ADAPTED], ids=["prompt", "adapter"])
def test_best_outputs_come_from_a_trial_when_its_rows_also_validate(task, tmp_path):
    call = CALL | task | {"valset": None, "run_dir": tmp_path}
    for result in (optimize(**call), optimize(**call)):  # the second reads them from the log
        outputs = result.best_outputs_valset
        assert any(index for pairs in outputs.values() for index, _ in pairs)
        assert all(output is not None for pairs in outputs.values() for _, output in pairs)
