"""Runs each built-in algorithm, to see what its policy is shown.

After a change to an algorithm's items or members, write the kit's samples again:

    python tests/testing/real_items.py
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import attrs

TESTS = Path(__file__).parents[1]
FOLDERS = ["", "search", "adapters/ace", "adapters/meta_harness", "adapters/evolve/program"]
sys.path += [str(TESTS / folder) for folder in FOLDERS]

import ace_school  # noqa: E402
import harnesses  # noqa: E402
import test_program_search as programs  # noqa: E402
import topics  # noqa: E402
import toy  # noqa: E402

from flashevolve.adapters import gepa  # noqa: E402
from flashevolve.adapters.evolve import program  # noqa: E402
from flashevolve.log.serialization import describe  # noqa: E402
from flashevolve.testing import contract, simulate  # noqa: E402


def seen_in(job, seeds):
    watched = contract.Watched(job.workflow.staleness)
    job = attrs.evolve(job, workflow=attrs.evolve(job.workflow, staleness=watched))
    for seed in seeds:
        assert simulate(job, seed=seed, spread=1.5).result.stop_reason != "error"
    return watched.seen


def search():
    harmful = "Never trust arithmetic."

    def solver(messages):
        is_hurt = harmful in messages[0]["content"] and messages[-1]["content"][-1] in "012"
        return ("wrong" if is_hurt else topics.solver(messages)) + " indeed" * 1500

    def reflector(request):
        extra = [] if harmful in request else [harmful]
        return topics.fenced(topics.shown_prompt(request), *topics.hinted(request, 1), *extra)

    models = {"task_lm": solver, "reflection_lm": reflector}
    rows = {"trainset": topics.rows("train", 12), "valset": topics.rows("val", 8)}
    job = gepa.prepare(**topics.CALL | models | rows, search="lessons", staleness="full")
    return seen_in(job, range(4))


def paper():
    jobs = (toy.gepa_job(policy, calls=200) for policy in ("full", "reflective"))
    return [facts for job in jobs for facts in seen_in(job, range(4))]


def ace():
    return seen_in(ace_school.job(staleness="full", validate_every=2), range(4))


def meta_harness():
    job = harnesses.job(harnesses.varied, harnesses=6, staleness="full", seeds=None, proposers=2)
    return seen_in(job, [0])


def evolve_program():
    def evaluate(self, seed, text):
        said = {"feedback": "", "error": "", "undefined": [], "digest": ""}
        score = programs.total(text)
        return {"score": score, "metrics": {"combined_score": score}, **said}

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(programs.Evaluator, "run", evaluate),
    ):
        files = Path(folder, "program.py"), Path(folder, "evaluator.py")
        files[0].write_text(programs.SEED)
        files[1].touch()
        settings = {"evaluators": 3, "max_metric_calls": 60, "run_code_without_sandbox": True}
        return seen_in(program.prepare(*files, model=programs.improver(), **settings), [0])


RUNS = {
    run.__name__.replace("_", "-"): run
    for run in (search, paper, ace, meta_harness, evolve_program)
}

if __name__ == "__main__":
    shapes = {name: describe(contract.Shape.of(run())) for name, run in RUNS.items()}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(x)}" for name, x in shapes.items())
    Path(contract.__file__).with_name("shapes.json").write_text(f"{{\n{lines}\n}}\n")
