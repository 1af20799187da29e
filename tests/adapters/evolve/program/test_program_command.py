"""`flashevolve evolve PROGRAM --evaluator FILE`, its input files, and the shipped example."""

import json
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
from loopback import completion, serve
from sandboxing import needs_sandbox

from flashevolve.adapters.evolve.program import optimize, prepare
from flashevolve.cli import main
from flashevolve.errors import ConfigError

EXAMPLE = Path(__file__).parents[4] / "examples" / "evolve_program"
PROGRAM = "# EVOLVE-BLOCK-START\nx = 1  # é\n# EVOLVE-BLOCK-END\n"
EVALUATOR = "import runpy\ndef evaluate(p):\n    return {'combined_score': runpy.run_path(p)['x']}"
EVOLVE = "evolve program.py --evaluator evaluator.py --model openai/m --run-dir run --proposers 1"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    Path("program.py").write_text(PROGRAM, "utf-8")
    Path("evaluator.py").write_text(EVALUATOR)


@pytest.fixture
def command(monkeypatch, capsys):
    numbers = iter(range(2, 999))
    with serve(lambda body: (200, completion(f"```\nx = {next(numbers)}\n```"))) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)

        def run(line, status=0):
            code = main(line.split())
            out, err = capsys.readouterr()
            assert code == status, err
            return err if status else out

        run.server = server
        yield run


def planned(**settings):
    return prepare(
        "program.py", "evaluator.py", model="openai/m", run_code_without_sandbox=True, **settings
    )


@needs_sandbox
def test_a_run_leaves_a_patch_and_resumes_replays_and_reports(command):
    saved = ("\ufeff" + PROGRAM.replace("\n", "\r\n")).encode()
    Path("program.py").write_bytes(saved)
    Path("config.yaml").write_text("max_iterations: 4\nllm: {api_key: a-key-for-this-test}")
    first = json.loads(command(f"{EVOLVE} --json"))
    assert (first["seed_score"], first["best_score"], first["best_scores"]) == (1, 2, [2, 2])
    assert Path("program.py").read_bytes() == saved
    assert "a-key-for-this-test" not in Path("run/events.jsonl").read_text()
    Path.cwd().rename(Path.cwd().with_name("moved"))
    assert "combined_score 3" in command("resume run --max-metric-calls 6")
    assert "agree with all" in command("replay run")
    command("report run")
    assert "combined_score 4" in command("fork run --max-metric-calls 3 --staleness sync")
    subprocess.run(["git", "apply", "run/best.diff"], check=True, capture_output=True)
    assert Path("program.py").read_bytes() == saved.replace("1  # é".encode(), b"3")
    assert Path("run/best.py").read_bytes() == Path("program.py").read_bytes()


@needs_sandbox
def test_a_broken_evaluator_costs_no_model_call_and_can_be_mended(command):
    Path("evaluator.py").write_text("import absent")
    assert "No module named 'absent'" in command(f"{EVOLVE} --max-metric-calls 6", status=1)
    assert command.server.requests == []
    Path("evaluator.py").write_text(EVALUATOR)
    assert json.loads(command("resume run --json"))["best_score"] > 1


def test_without_a_sandbox_it_must_be_told_and_so_must_a_resume(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "--run-code-without-sandbox" in command(EVOLVE, status=2)
    command(f"{EVOLVE} --run-code-without-sandbox --max-metric-calls 2")
    assert "with no sandbox" in command("resume run --max-metric-calls 4", status=2)


@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        ("loopback: Failed RTM_NEWADDR", "AppArmor"),
        ("Can't mount proc on /proc", "systempaths"),
    ],
)
def test_a_sandbox_that_cannot_start_is_found_before_the_folder_is_made(
    command, monkeypatch, tmp_path, said, remedy
):
    (tmp_path / "bwrap").write_text(f'#!/bin/sh\necho "bwrap: {said}" >&2; exit 1')
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert remedy in command(EVOLVE, status=2)
    command(f"{EVOLVE} --run-code-without-sandbox --max-metric-calls 2")


def test_the_patch_applies_to_mixed_line_ends_outside_the_working_folder(command, monkeypatch):
    Path("program.py").write_bytes(saved := PROGRAM.replace("\n", "\r\n", 1).encode())
    Path("work").mkdir()
    monkeypatch.chdir("work")
    outside = EVOLVE.replace(" program.py", " ../program.py").replace(
        " evaluator.py", " ../evaluator.py"
    )
    command(f"{outside} --run-code-without-sandbox --max-metric-calls 4")
    subprocess.run(
        ["git", "apply", "work/run/best.diff"], cwd="..", check=True, capture_output=True
    )
    assert Path("../program.py").read_bytes() == saved.replace("1  # é".encode(), b"2")


def test_the_configs_arguments_reach_the_evaluator_and_its_low_memory_limit_does_not():
    Path("evaluator.py").write_text("def evaluate(p, n=1):\n    bytearray(80 << 20)\n    return n")
    Path("config.yaml").write_text("evaluator: {memory_limit_mb: 64, evaluator_args: {n: 50}}")
    assert planned().workflow.evaluator.run(None, PROGRAM)["score"] == 50


def test_optimize_does_not_start_from_it_and_says_what_does(command):
    command(f"{EVOLVE} --run-code-without-sandbox --max-metric-calls 2")
    Path("rows.csv").write_text("question,answer\n" + "".join(f"q{n},a\n" for n in range(30)))
    for flags in ("", "--prompt Hi", "--algorithm gepa"):
        error = command(f"optimize rows.csv --from run {flags}", status=2)
        assert "run holds one of evolve-program" in error and "flashevolve resume run" in error


def test_the_config_sets_what_no_argument_does():
    Path("config.yaml").write_text(
        "diff_based_evolution: false\nmax_iterations: 77\nunknown: 1\n"
        "prompt: {system_message: Pack it.}\n"
        "evaluator: {timeout: 9, cascade_thresholds: [1.3], parallel_evaluations: 5}"
    )
    job = planned(evaluators=2)
    search, evaluator = job.workflow, job.workflow.evaluator
    assert (search.description, search.edits, search.evaluators) == ("Pack it.", "rewrite", 2)
    assert (evaluator.seconds, evaluator.thresholds, job.budget.metric_calls) == (9, (1.3,), 77)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("program.py", b"# EVOLVE-BLOCK-START\n", "has no EVOLVE-BLOCK-END"),
        ("program.py", b"\n# EVOLVE-BLOCK-END\n", "line 2 has EVOLVE-BLOCK-END"),
        ("program.py", b"x = 1  # EVOLVE-BLOCK-START\n", "a line of its own"),
        ("program.py", PROGRAM.encode("utf-16"), "Save it as UTF-8"),
        ("program.py", b"# coding: latin-1\n# \xe9", "Save it as UTF-8"),
        ("program.py", b"#" * 1_000_001, "over 1,000,000 bytes"),
        ("evaluator.py", b"def evaluate(", "not valid Python"),
        ("config.yaml", b"a: 1\nkey: [secret: ::", "as YAML at line 2$"),
        ("config.yaml", b"evaluator: {evaluator_args: {api_key: abc}}", "no key"),
        ("config.yaml", b"- 1", "settings by name"),
        ("config.yaml", b"evaluator: {timeout: soon}", "evaluator.timeout must be a number"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused_with_the_cause(name, content, complaint):
    Path(name).write_bytes(content)
    with pytest.raises(ConfigError, match=complaint):
        planned()


@needs_sandbox
def test_the_example_improves_with_no_key():
    shutil.copytree(EXAMPLE, "example")
    model = runpy.run_path("example/run.py")["stand_in"]
    files = "example/initial_program.py", "example/evaluator.py"
    result = optimize(*files, model=model, staleness="sync", max_metric_calls=8)
    assert result.metrics["combined_score"] == result.score > result.seed_score


def test_a_stalled_search_says_what_became_of_the_replies(command):
    command.server.handler = lambda body: (200, completion("```\nx = 1\n```"))
    summary = command(f"{EVOLVE} --run-code-without-sandbox")
    assert re.search(r"has stalled.*\n +most often \(\d+ times\): not evaluated: ", summary)
    assert "discarded   not evaluated: " in command("show run")


def test_warnings_and_the_last_metric_call_are_in_plain_words(command, capsys):
    Path("config_phase_1.yaml").write_text("max_iterations: 4")
    assert main(f"{EVOLVE} --run-code-without-sandbox --max-metric-calls 3".split()) == 0
    out, err = capsys.readouterr()
    assert err.startswith("warning: there is no config.yaml")
    assert "1 metric call is left" in out


def test_a_judge_is_refused_since_the_evaluator_scores(command):
    assert "--judge-model" in command(f"{EVOLVE} --judge-model openai/m", status=2)


def test_show_names_what_a_candidate_raised(command):
    command.server.handler = lambda body: (200, completion("```\nx = 1 / 0\n```"))
    command(f"{EVOLVE} --run-code-without-sandbox --max-metric-calls 4")
    assert "no score: evaluate raised: ZeroDivisionError" in command("show run")
