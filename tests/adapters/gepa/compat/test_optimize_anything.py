"""Any text, and an evaluator function."""

import re
import subprocess
import sys
import threading

import pytest
from lessons import adding_lessons as reflector

import flashevolve.adapters.gepa.optimize_anything as oa
from flashevolve.adapters import gepa
from flashevolve.adapters.gepa.anything_task import is_prose
from flashevolve.errors import ConfigError


def guesser(prompt):
    """Adds one to the number that it is shown."""
    found = re.search(r"x = (\d+)", prompt)
    return f"```python\nx = {int(found[1]) + 1 if found else 0}\n```"


def config(kinds=oa, reflect=guesser, **engine):
    return kinds.GEPAConfig(
        engine=kinds.EngineConfig(**{"max_metric_calls": 24} | engine),
        reflection=kinds.ReflectionConfig(reflection_lm=reflect),
    )


def closeness(text):
    return -abs(3 - int(text[4:]))


def test_text_goes_in_and_text_comes_out_and_the_model_sees_what_the_evaluator_said():
    prompts = []

    def evaluator(candidate, opt_state):
        oa.log("logged", len(opt_state.best_example_evals))
        print("printed")
        return closeness(candidate), {"Error": ValueError("too low"), "scores": {"short": 1}}

    settings = config(reflect=lambda p: prompts.append(p) or guesser(p), capture_stdio=True)
    result = oa.optimize_anything("x = 0", evaluator=evaluator, objective="Hit 3", config=settings)
    assert result.best_candidate == "x = 3"
    assert result.objective_pareto_front == {"short": 1}
    assert all(part in prompts[0] for part in ("Hit 3", "logged", "printed", "too low"))
    assert type(result).from_dict(result.to_dict()).best_candidate == "x = 3"


def test_named_texts_a_dataset_and_gepas_own_config():
    theirs = pytest.importorskip("gepa.optimize_anything")
    result = oa.optimize_anything(
        {"code": "x = 0"},
        evaluator=lambda candidate, example: example * closeness(candidate["code"]),
        dataset=[1, 2],
        config=config(theirs, max_metric_calls=None, max_candidate_proposals=2, parallel=False),
        staleness="sync",
    )
    assert (result.best_candidate, result.run.proposals) == ({"code": "x = 2"}, 2)


def test_a_batch_evaluator_gets_whole_batches():
    sizes = set()

    def evaluate(pairs):
        sizes.add(len(pairs))
        return [closeness(text) for text, _ in pairs]

    result = oa.optimize_anything(
        "x = 2", batch_evaluator=evaluate, dataset=[1, 2], config=config()
    )
    assert (result.best_candidate, sizes) == ("x = 3", {2})


def test_a_seed_is_written_once_and_found_again_on_resume(tmp_path):
    seeds = iter(["```\nx = 1\n```"])

    def reflect(prompt):
        return guesser(prompt) if "x = " in prompt else next(seeds)

    for budget in (4, 24):
        settings = config(reflect=reflect, run_dir=tmp_path, max_metric_calls=budget)
        result = oa.optimize_anything(evaluator=closeness, objective="Hit 3", config=settings)
    assert (result.candidates[0], result.best_candidate) == (
        {"current_candidate": "x = 1"},
        "x = 3",
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"evaluator": None}, "give evaluator"),
        ({"seed_candidate": None}, "give an objective"),
        ({"config": {"engine": {"budget": 3}}}, "config.engine has no setting budget"),
        ({"config": {"refiner": {}}}, "refiner cannot apply"),
        ({"config": oa.OptimizeAnythingConfig(engine="best_of_n")}, "engine must be 'gepa'"),
        ({"config": config(write_agent_state=True)}, "write_agent_state cannot apply"),
        ({"test_set": []}, "test_set is empty"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        oa.optimize_anything(**{"seed_candidate": "x = 0", "evaluator": closeness} | change)


def test_prose_with_a_dataset_gets_the_lesson_search_and_the_objective_as_its_hint():
    prompts = []

    def evaluator(text, example):
        return float(f"rule-{example % 8}" in text), {"Feedback": f"hint-{example % 8}"}

    settings = config(reflect=lambda p: prompts.append(p) or reflector(p), max_metric_calls=120)
    given = {"evaluator": evaluator, "dataset": range(16), "config": settings}
    result = oa.optimize_anything("Answer the question.", objective="Know the rules", **given)
    assert (result.search, result.best_score > 0) == ("lessons", True)
    assert result.lessons[0]["text"] in result.best_candidate
    assert all("Know the rules" in prompt for prompt in prompts)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("You are a support agent. Answer {question} in one line.", True),
        ('# Task\n\nLabel the review.\n\n- Be brief\n\n```json\n{"a": [1]}\n```', True),
        ("请用一句话回答问题。", True),
        ('def f():\n    """Adds one. It is simple and it is quick."""\n    return x', False),
        ("// Sorts the list.\nfunction f(a) { return a.sort(); }", False),
        ("SELECT name FROM users WHERE age IS NULL", False),
        ("retries: 3\nmode: fast", False),
        ('<svg width="3"><circle r="1"/></svg>', False),
        ("", False),
    ],
)
def test_prose_is_told_from_code(text, expected):
    assert is_prose(text) is expected


def test_the_flat_config_a_test_set_and_the_lean_accessors():
    flat = oa.OptimizeAnythingConfig(
        max_evals=24, stop_at_score=0, engine_config={"reflection": {"reflection_lm": guesser}}
    )
    result = oa.optimize_anything(
        "x = 1",
        evaluator=lambda text, example: example["weight"] * closeness(text),
        dataset=[{"weight": 1}],
        test_set=[{"weight": 2, "id": "double"}, {"weight": 4}],
        config=flat,
    )
    assert (result.search, result.best_candidate, result.best_score) == ("paper", "x = 3", 0)
    assert (result.run.stop_reason, result.total_evals) == ("paused", result.run.metric_calls)
    assert result.metadata["baseline_test_scores"] == {"double": -4, "test_1": -8}
    assert (result.metadata["baseline_test_score"], result.metadata["test_score"]) == (-6, 0)


def test_an_image_and_another_threads_log_reach_the_model(tmp_path):
    (picture := tmp_path / "plot.gif").write_bytes(b"GIF89a")
    asked = []

    def evaluator(text):
        context = oa.get_log_context()
        thread = threading.Thread(target=lambda: (oa.set_log_context(context), oa.log("from afar")))
        thread.start()
        thread.join()
        return closeness(text), {"Plot": oa.Image(path=picture)}

    settings = config(reflect=lambda p: asked.append(p) or "```\nx = 3\n```", max_metric_calls=4)
    assert (
        oa.optimize_anything("x = 0", evaluator=evaluator, config=settings).best_candidate
        == "x = 3"
    )
    text, image = asked[0][0]["content"]
    assert "from afar" in text["text"]
    assert image["image_url"]["url"] == "data:image/gif;base64,R0lGODlh"


def test_a_name_that_is_not_here_says_the_way_round():
    assert not hasattr(oa, "RefinerConfig")
    with pytest.raises(AttributeError, match=r"RefinerConfig.*refine inside your evaluator"):
        oa.RefinerConfig()


def test_a_stopper_ends_the_run_at_the_reflections_own_cost():
    def reflect(prompt):
        reflect.total_cost += 1
        return f"```\nx = {reflect.total_cost}\n```"

    with pytest.raises(ConfigError, match="could never fire"):
        gepa.MaxReflectionCostStopper(2, reflect)
    reflect.total_cost = 0
    stopper = gepa.MaxReflectionCostStopper(2, reflect)
    assert isinstance(stopper, gepa.StopperProtocol)
    limits = {"stop_callbacks": stopper, "max_metric_calls": 100, "staleness": "sync"}
    result = oa.optimize_anything("x = 0", evaluator=closeness, reflection_lm=reflect, **limits)
    assert (reflect.total_cost, result.run.stop_reason) == (2, "paused")
    assert result.eval_server_calls == result.run.metric_calls


def test_neither_gepa_nor_a_tracker_is_imported():
    code = (
        "import sys, flashevolve.adapters.gepa; print({'gepa', 'wandb', 'mlflow'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
