"""What a user of dspy.GEPA relies on."""

import inspect
import itertools
import json
import logging
import subprocess
import sys
import threading
from types import SimpleNamespace

import cloudpickle
import dspy
import loopback
import pytest
from dspy import lm15
from dspy.primitives.local_interpreter import LocalInterpreter
from dspy.teleprompt.gepa import InstructionProposer
from dspy_world import (
    TRAIN,
    VAL,
    Program,
    ScriptedLM,
    answer,
    instructions,
    metric,
    model_calls,
    respond,
    served_lm,
)

import flashevolve as fe
from flashevolve.adapters.dspy import GEPA
from flashevolve.adapters.dspy.optimizer import _details
from flashevolve.adapters.gepa import GEPAResult
from flashevolve.errors import ConfigError, ResumeMismatch, RunFailed

BEST = ["Draft it. RULE-draft", "Finish it. RULE-final"]
FLEX_SOURCE = """\
class Constant(dspy.Module):
    def forward(self, **inputs):
        return dspy.Prediction(answer="OK")
"""


def compiled(program=None, *, lm=None, metric=metric, train=TRAIN, val=VAL, **arguments):
    lm = lm or ScriptedLM()
    arguments = {"max_metric_calls": 80, "reflection_lm": lm, "track_stats": True, **arguments}
    arguments.setdefault("gepa_kwargs", {"search": "paper"})  # pass {} for the default search
    with dspy.context(lm=lm):
        return GEPA(metric, **arguments).compile(program or Program(), trainset=train, valset=val)


def test_it_has_dspys_signatures():
    assert inspect.signature(GEPA) == inspect.signature(dspy.GEPA)
    ours, theirs = (inspect.signature(kind.compile).parameters for kind in (GEPA, dspy.GEPA))
    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize("optimizer", [dspy.GEPA, GEPA], ids=["dspy", "flashevolve"])
def test_a_two_module_program_runs_with_either_import(optimizer, tmp_path):
    student = Program()
    with loopback.serve(respond) as server, dspy.context(lm=served_lm(server, cache=False)):
        best = optimizer(
            metric=metric,
            max_full_evals=8,
            reflection_lm=served_lm(server, "large"),
            track_stats=True,
            track_best_outputs=True,
        ).compile(student, trainset=TRAIN, valset=VAL)
        best.save(tmp_path / "best.json")
        loaded = Program()
        loaded.load(tmp_path / "best.json")
        assert loaded(word="new").answer == "OK"
    assert instructions(best) == instructions(loaded) == BEST
    assert instructions(student) == ["Draft it.", "Finish it."]
    details = best.detailed_results
    assert (details.val_aggregate_scores[0], max(details.val_aggregate_scores)) == (0.0, 1.0)
    assert instructions(details.best_candidate) == BEST
    assert details.to_dict()["candidates"][0] == {"draft": "Draft it.", "final": "Finish it."}
    assert details.best_outputs_valset[0][0][1].answer == "OK"


def test_the_whole_program_saves_with_the_users_lm_and_nothing_of_ours(tmp_path, capsys):
    with loopback.serve(respond) as server:
        student, lm = Program(), served_lm(server)
        student.set_lm(lm)
        best = compiled(student, lm=lm)
        assert [predictor.lm for predictor in best.predictors()] == [lm, lm]
        best.save(tmp_path / "program", save_program=True)
        assert dspy.load(tmp_path / "program", allow_pickle=True)(word="new").answer == "OK"
    assert b"flashevolve" not in (tmp_path / "program" / "program.pkl").read_bytes()
    assert capsys.readouterr().out == ""


def test_a_run_replays_without_dspy(tmp_path):
    compiled(log_dir=str(tmp_path))
    code = "import sys, flashevolve; flashevolve.replay(sys.argv[1]); print('dspy' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_a_finished_run_resumes_for_nothing_and_another_model_is_refused(tmp_path):
    first = compiled(log_dir=str(tmp_path), track_best_outputs=True)
    lm = ScriptedLM()
    again = compiled(lm=lm, log_dir=str(tmp_path), track_best_outputs=True)
    assert (instructions(again), lm.engine.asked) == (instructions(first), [])
    assert again.detailed_results.best_outputs_valset[0][0][1].answer == "OK"
    with pytest.raises(ResumeMismatch, match="scripted"):
        compiled(lm=ScriptedLM(name="another"), log_dir=str(tmp_path), track_best_outputs=True)


@pytest.mark.parametrize(
    ("budget", "val", "calls"),
    [
        ({"max_full_evals": 2}, VAL, 20),
        ({"max_full_evals": 2}, None, 12),
        ({"auto": "light"}, VAL, None),
    ],
)
def test_budgets_are_dspys(budget, val, calls):
    optimizer = GEPA(metric, reflection_lm=ScriptedLM(), gepa_kwargs={"max_tokens": 1}, **budget)
    with dspy.context(lm=ScriptedLM()):
        optimizer.compile(Program(), trainset=TRAIN, valset=val)
    assert optimizer.max_metric_calls == (calls or optimizer.auto_budget(2, 6, len(VAL)))


def test_arguments_reach_the_search_and_those_left_out_take_our_defaults(tmp_path):
    def settings(name, **arguments):
        compiled(log_dir=str(tmp_path / name), **arguments)
        fields = next(fe.History(tmp_path / name).events()).workflow
        return [fields[key] for key in ("minibatch", "pareto_share", "trim")]

    ours = {"max_tokens": 50, "search": "paper"}
    assert settings("plain", max_metric_calls=None, gepa_kwargs=ours) == [3, 0.2, True]
    assert settings(
        "given",
        reflection_minibatch_size=2,
        candidate_selection_strategy="pareto",
        gepa_kwargs={**ours, "trim": False},
    ) == [2, 1.0, False]


def test_a_component_selector_sees_dspys_trajectories():
    def last_to_run(state, trajectories, subsample_scores, candidate_idx, candidate):
        _, _, outputs = trajectories[0]["trace"][-1]
        assert outputs.answer == trajectories[0]["prediction"].answer
        return ["final"]

    best = compiled(component_selector=last_to_run, max_metric_calls=30)
    assert instructions(best) == ["Draft it.", BEST[1]]


def test_dspys_own_proposer_is_logged_as_reflection(tmp_path):
    best = compiled(instruction_proposer=InstructionProposer(), log_dir=str(tmp_path))
    assert instructions(best) == BEST
    asked = [c.request for c in model_calls(tmp_path) if c.request["model"] == "reflection"]
    assert asked
    assert all("new_instruction" in each["messages"][0]["content"] for each in asked)


class Looking(dspy.Signature):
    """Finish it."""

    picture: dspy.Image = dspy.InputField()
    chat: dspy.History = dspy.InputField()
    count: int = dspy.InputField()
    answer: str = dspy.OutputField()


PICTURE = dspy.Image("data:image/png;base64,AAAA")
PICTURES = [dspy.Example(picture=PICTURE, chat=dspy.History(messages=[]), count=n) for n in (1, 2)]
PICTURES = [row.with_inputs("picture", "chat", "count") for row in PICTURES]


def test_a_users_proposer_gets_images_as_objects_and_the_rest_as_text():
    seen = []

    def proposer(candidate, reflective_dataset, components_to_update):
        seen.extend(reflective_dataset["self"])
        return {"self": "Finish it. RULE-final"}

    rows = {"train": PICTURES[:1], "val": PICTURES}
    best = compiled(
        dspy.Predict(Looking), instruction_proposer=proposer, reflection_lm=None, **rows
    )
    assert instructions(best) == BEST[1:]
    assert seen[0] == {
        "Inputs": {"picture": PICTURE, "Context": "```json\n```", "count": "1"},
        "Generated Outputs": {"answer": "??"},
        "Feedback": "hint:self",
    }


def test_the_reflection_model_sees_a_programs_images():
    reflector = ScriptedLM()
    rows = {"train": PICTURES, "val": PICTURES, "gepa_kwargs": {}}
    best = compiled(dspy.Predict(Looking), reflection_lm=reflector, **rows)
    assert instructions(best) == BEST[1:]
    assert "image" in {part["type"] for part in reflector.engine.asked[0][-1]["content"]}


@pytest.mark.parametrize("search", ["lessons", "paper"])
def test_an_image_in_an_unannotated_field_is_shown_as_an_image(search):
    reflector, program = ScriptedLM(), dspy.Predict(dspy.Signature("page -> answer", "Finish it."))
    rows = [dspy.Example(page=["Page 1", PICTURE]).with_inputs("page")]
    chosen = {"gepa_kwargs": {"search": search}, "max_metric_calls": 30}
    compiled(program, reflection_lm=reflector, train=rows, val=rows, **chosen)
    text, image = reflector.engine.asked[0][-1]["content"]
    assert '["Page 1", "[an image]"]' in text["text"]
    assert (image["type"], "AAAA" in text["text"]) == ("image", False)


def test_a_metric_reads_its_own_rows_token_usage():
    """The rows send one request, so that each could be served by another's call."""
    engine, turns, seen = ScriptedLM().engine, itertools.count(1), []
    together = threading.Barrier(4, timeout=20)

    def complete(request):
        together.wait()
        tokens = next(turns)
        message, usage = (
            lm15.Message.assistant(f"<answer>{tokens}</answer>"),
            lm15.Usage(input_tokens=7, output_tokens=tokens),
        )
        return lm15.Response(None, request.model, message, "stop", usage)

    def frugal(gold, pred, *_):
        seen.append((int(pred.answer), pred.get_lm_usage()["scripted"]["completion_tokens"]))
        return 1.0

    engine.complete, rows = complete, [dspy.Example(word="same").with_inputs("word")] * 4
    with dspy.context(track_usage=True), pytest.warns(UserWarning, match="no room"):
        lm, program = dspy.BaseLM("scripted", engine=engine), dspy.Predict("word -> answer")
        compiled(program, lm=lm, metric=frugal, train=rows, val=rows, max_metric_calls=4)
    assert sorted(seen) == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_the_default_search_reports_its_lessons_and_merging_chooses_the_papers(tmp_path):
    program = dspy.Predict(dspy.Signature("word -> answer", "Finish it."))
    best = compiled(program, gepa_kwargs={}, max_metric_calls=40, track_best_outputs=True)
    details = best.detailed_results
    assert instructions(best) == BEST[1:]
    assert [f"Finish it. {lesson['text']}" for lesson in details.lessons] == BEST[1:]
    assert details.best_outputs_valset[0][0][1].answer == "?K"
    for name, given in {
        "named": {"gepa_kwargs": {"search": "paper"}},
        "merging": {"use_merge": True, "gepa_kwargs": {}},
    }.items():
        compiled(log_dir=str(tmp_path / name), max_metric_calls=20, **given)
        assert next(fe.History(tmp_path / name).events()).workflow["max_merges"] == 5
    resumed = compiled(
        log_dir=str(tmp_path / "named"), max_metric_calls=40, gepa_kwargs={}
    ).detailed_results
    assert resumed.lessons == []


def test_the_results_name_the_returned_program_even_if_another_scored_more():
    scores = {"val_aggregate_scores": [0.5, 0.6], "val_subscores": [{}, {}], "best_idx": 0}
    lineage = {"parents": [[None], [0]], "discovery_eval_counts": [0, 9]}
    result = GEPAResult(
        candidates=["seed", "lucky"], per_val_instance_best_candidates={}, **scores, **lineage
    )
    saved = cloudpickle.dumps(_details(result, SimpleNamespace(build_program=str.upper)))
    assert (cloudpickle.loads(saved).best_candidate, b"flashevolve" in saved) == ("SEED", False)


def rambles_without_its_rule(messages):
    reply = answer(messages)
    return "no tags here" if reply == "<draft>?</draft>" else reply


def test_an_unparseable_reply_is_a_failure_to_learn_from():
    reflector = ScriptedLM()
    lm = ScriptedLM(rambles_without_its_rule)
    best = compiled(lm=lm, reflection_lm=reflector, failure_score=-1.0, max_metric_calls=120)
    assert best.detailed_results.val_aggregate_scores[0] == -1.0
    assert instructions(best) == BEST
    assert (
        "no tags here\nFeedback: The reply could not be parsed"
        in reflector.engine.asked[0][0]["content"]
    )


def test_format_failures_can_be_kept_from_reflection():
    reflector, lm = ScriptedLM(), ScriptedLM(rambles_without_its_rule)
    compiled(
        lm=lm, reflection_lm=reflector, add_format_failure_as_feedback=False, max_metric_calls=10
    )
    assert reflector.engine.asked == []


@pytest.mark.parametrize("search", ["lessons", "paper"])
def test_a_row_that_raises_gets_the_failure_score(search, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dspy"), "handlers", [caplog.handler])

    def fussy(gold, *rest):
        return 1 / 0 if gold.word == "val2" else metric(gold, *rest)

    details = compiled(metric=fussy, gepa_kwargs={"search": search}).detailed_results
    assert details.val_subscores[details.best_idx] == {0: 1.0, 1: 1.0, 2: 0.0, 3: 1.0}
    [shown] = {each.name for each in caplog.records if "ZeroDivisionError" in each.getMessage()}
    assert shown.startswith("dspy.")


def test_an_outage_of_the_users_own_client_is_not_scored():
    outages = [ConnectionResetError(), ConnectionResetError()]

    def remote(*_):
        if outages:
            raise RuntimeError("the judge is down") from outages.pop()
        return 1.0

    details = compiled(metric=remote, max_metric_calls=4, num_threads=1).detailed_results
    assert (details.val_aggregate_scores, outages) == ([1.0], [])


def test_a_broken_metric_stops_the_run_and_leaves_no_false_score(tmp_path):
    same = {"log_dir": str(tmp_path)}
    with pytest.raises(RunFailed, match=r"The metric raised AttributeError.*anwser"):
        compiled(metric=lambda gold, pred, *_: pred.anwser, **same)
    mended = compiled(metric=lambda *_: 0.25, max_metric_calls=50, **same)
    assert mended.detailed_results.val_aggregate_scores == [0.25]


def test_wandb_and_mlflow_track_a_compile(tmp_path, monkeypatch):
    wandb, mlflow = pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    quiet = {"x_disable_stats": True, "x_disable_meta": True}
    store = {"mlflow_tracking_uri": (tmp_path / "runs").as_uri(), "mlflow_experiment_name": "dspy"}
    best = compiled(
        use_wandb=True,
        wandb_init_kwargs={"mode": "offline", "settings": quiet, "id": "ours"},
        use_mlflow=True,
        gepa_kwargs=store,
    )
    wandb.teardown()
    [table] = tmp_path.glob("wandb/*-ours/files/media/table/candidates*.json")
    assert len(json.loads(table.read_text())["data"]) == len(best.detailed_results.candidates)
    logged = mlflow.last_active_run().data
    assert (logged.metrics["best_valset_score"], logged.params["summary/best/final"]) == (
        1,
        BEST[1],
    )


def test_objective_scores_are_reported():
    def two_aims(gold, pred, *_):
        return dspy.Prediction(score=0.5, feedback="", objective_scores={"brevity": 0.75})

    details = compiled(metric=two_aims, max_metric_calls=10).detailed_results
    assert details.val_aggregate_subscores == [{"brevity": 0.75}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"program": Program}, "instance of a dspy.Module"),
        ({"program": dspy.Module()}, "no predictor"),
        ({"train": []}, "trainset is empty"),
        ({"val": [dspy.Example(word="x")]}, r"valset\[0\].*with_inputs"),
        ({"reflection_lm": "openai/gpt-5"}, r"dspy\.LM"),
        ({"gepa_kwargs": {"executor": "ray"}}, "live in this process"),
        ({"gepa_kwargs": {"stalness": "full"}}, "stalness"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        compiled(**arguments)


def test_a_flex_modules_code_is_optimised(tmp_path):
    sources = iter(["class (", FLEX_SOURCE])
    lm = ScriptedLM()
    best = compiled(
        dspy.Flex("word -> answer", interpreter_factory=LocalInterpreter),
        lm=lm,
        train=TRAIN[:1],
        val=VAL[:1],
        code_proposer=lambda **_: {"self": next(sources, FLEX_SOURCE)},
        max_metric_calls=12,
        reflection_minibatch_size=1,
        log_dir=str(tmp_path),
        gepa_kwargs={"staleness": "sync"},
    )
    assert (best.module_src, best.detailed_results.val_aggregate_scores) == (FLEX_SOURCE, [0, 1])
    assert len(model_calls(tmp_path)) == len(lm.engine.asked) > 0
