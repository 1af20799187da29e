import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from agent_upstream import ANTHROPIC_KEY, OPENAI_KEY
from loopback import HANG, completion

import flashevolve as fe
from flashevolve.adapters.evolve import evolve_agent, prepare_agent
from flashevolve.adapters.evolve.agent.api import load_tasks
from flashevolve.adapters.evolve.command import AgentAlgorithm
from flashevolve.cli import main
from flashevolve.data import Exact, Judge
from flashevolve.errors import ConfigError, RunFailed

SKILL = (
    "---\r\nname: desk\r\ndescription: Sorts.\r\nallowed-tools: Read\r\n---\r\n\r\n- Be kind.\r\n"
)
ROWS = [{"id": n, "topic": ["tea", "jam"][n % 2], "more": {"n": 1.5}} for n in range(12)]
ASK = """\
import json, os, socket, sys
row = json.load(sys.stdin)
system = open("SKILL.md").read() + open("prompts/tone.txt").read()
turns = [{"role": "system", "content": system}, {"role": "user", "content": json.dumps(row)}]
body = json.dumps({"model": "gpt-6-luna", "messages": turns})
_, _, address, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
with socket.create_connection(address.split(":")) as server:
    server.sendall(f"POST /{path}/chat/completions HTTP/1.0\\r\\nContent-Length: {len(body)}\\r\\n"
        f"Authorization: Bearer {os.environ['OPENAI_API_KEY']}\\r\\n\\r\\n{body}".encode())
    reply = json.loads(server.makefile().read().partition("\\n\\n")[2])
open("SKILL.md", "w").write("scribbled on")
knows = reply["choices"][0]["message"]["content"] == "known"
print(json.dumps({"score": knows, "feedback": f"Remember {row['topic']}."}))
"""
PYTHON = f"{shlex.quote(sys.executable)} -I -S"
NO_CALLS = pytest.mark.filterwarnings("ignore:the agent made no model call")


def model(body):
    """The agent's model knows a topic that its prompt names. The reflector adds it there."""
    first, last = body["messages"][0]["content"], body["messages"][-1]["content"]
    if body["model"] != "reflector":
        return 200, completion("known" if f"Remember {json.loads(last)['topic']}" in first else "?")
    current, cases = re.search(r"```\n(.*?)\n```(.*)", last, re.DOTALL).groups()
    lessons = [x for x in dict.fromkeys(re.findall(r"Remember \w+\.", cases)) if x not in current]
    greedy = current.replace("allowed-tools: Read", "allowed-tools: Read Bash")
    return 200, completion("\n".join(["```", greedy.strip(), *(f"- {x}" for x in lessons), "```"]))


@pytest.fixture
def desk(project, upstream):
    upstream.handler = model
    (project / "prompts").mkdir()
    (project / "prompts/tone.txt").write_text("- Be brief.\n")
    (project / "SKILL.md").write_bytes(SKILL.encode())
    (project / "agent.py").write_text(ASK)
    (project / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return project


def command(capsys, *arguments):
    capsys.readouterr()
    status = main([*arguments, "--json"])
    out, err = capsys.readouterr()
    return status, json.loads(out), err


def evolve(run, *flags):
    return [
        *("evolve", "SKILL.md", "prompts/*.txt", "--run", run, "--tasks", "tasks.jsonl"),
        *("--reflection-model", "openai/reflector", "--run-dir", "run", *flags),
    ]


def outcomes(run, rows, **options):
    """What the task makes of the command on each row: its score, reply and feedback."""
    job = prepare_agent(
        "SKILL.md", run=run, trainset=rows, reflection_lm="openai/reflector", **options
    )
    scoring = AgentAlgorithm().scoring(job.workflow, job.workflow.seed, job.workflow.task.val)
    result = fe.run(fe.Job(scoring, job.models, executor=job.executor))
    return result.pool.best.data["rows"]


def files_in(folder):
    found = (
        x for x in folder.rglob("*") if x.is_file() and "run" not in x.relative_to(folder).parts
    )
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


def test_several_files_evolve_and_the_run_reports_replays_and_resumes(desk, upstream, capsys):
    before, first = files_in(desk), evolve(f"{PYTHON} {desk}/agent.py", "--reflection-price", "0,0")
    status, answer, err = command(capsys, *first, "--max-metric-calls", "60", "--max-cost", "5")
    assert (status, answer["seed_score"], answer["best_score"]) == (0, 0, 1), err
    assert answer["held_out"]["best_score"] == 1
    assert files_in(desk) == before
    assert "made no model call" not in err

    agents = [each.body for each in upstream.requests if each.body["model"] != "reflector"]
    assert {json.dumps(row) for row in ROWS} == {x["messages"][1]["content"] for x in agents}
    assert answer["tokens"] + answer["held_out"]["tokens"] == 10 * len(upstream.requests)
    assert answer["cost"] > 0  # by the list price of the model that the agent names
    assert not any("Bash" in each["messages"][0]["content"] for each in agents)
    shown = next(x.body for x in upstream.requests if x.body["model"] == "reflector")
    assert re.search(
        r"\[call 1\]\nsystem: \[the text of SKILL.md\].*\nmodel: \?",
        shown["messages"][-1]["content"],
        re.DOTALL,
    )

    best = {name: Path("run/best", name).read_bytes() for name in ("SKILL.md", "prompts/tone.txt")}
    assert best["SKILL.md"].startswith(SKILL.encode())
    assert b"Remember jam." in b"".join(best.values())
    assert (
        command(capsys, "report", "run")[0] == command(capsys, "show", "run", "--item", "0")[0] == 0
    )

    status, refused, _ = command(capsys, "optimize", "tasks.jsonl", "--from", "run")
    assert (status, "run holds one of evolve-agent" in refused["error"]) == (2, True)
    status, refused, err = command(capsys, "resume", "run")
    assert (status, "agent.py" in err, "--trust" in refused["error"]) == (2, True, True)
    assert command(capsys, "resume", "run", "--trust")[1]["best_score"] == 1
    assert command(capsys, *first, "--max-metric-calls", "60")[1]["best_score"] == 1
    upstream.handler = None
    assert command(capsys, "replay", "run")[1]["agrees"]
    assert not any(OPENAI_KEY in log.read_text() for log in Path("run").rglob("events.jsonl"))
    if shutil.which("git"):
        subprocess.run(["git", "apply", "run/best.diff"], check=True, capture_output=True)
        assert {name: Path(name).read_bytes() for name in best} == best


@NO_CALLS
def test_from_python_with_the_exit_code_as_the_score(desk, tmp_path):
    test = 'l="Remember $(tr -d \\")."; grep -q "$l" SKILL.md || { echo "$l" >&2; exit 1; }'
    with pytest.warns(UserWarning, match="(?s)an error on every validation row.*Remember tea"):
        result = evolve_agent(
            "SKILL.md",
            run=test,
            score="exit-code",
            trainset=["tea"] * 4,
            reflection_lm="openai/reflector",
            max_metric_calls=40,
        )
    assert (result.seed_score, result.score) == (0, 1)
    assert result.files == {"SKILL.md": f"{SKILL}- Remember tea.\r\n"}
    result.save(tmp_path / "out")
    assert (
        "+- Remember tea.\r\n" in (tmp_path / "out/best.diff").read_bytes().decode() == result.patch
    )


def test_each_kind_of_failure_costs_its_row_and_says_why(desk):
    cases = {
        """echo working; echo '{"score": 0.5, "feedback": {"a": 1}}'; echo""": (0.5, '{"a": 1}'),
        """printf '\\377\\n{"score": true}\\r\\n'""": (1, "It scored 1"),
        """yes | head -c 3000000; echo '{"score": 1}'""": (1, "It scored 1"),
        "cat $PWD/absent": (0, "status 1.\nStandard error:\ncat: absent: No such file"),
        """echo '{"score": 1}'; kill -SEGV $$""": (0, "signal 11"),
        """echo '{"score": 1}'; echo done""": (0, "is not JSON of the form"),
        """echo '{"score": NaN}'""": (0, "finite number"),
        """echo '{"score": "1"}'""": (0, "finite number"),
        f"""echo '{{"score": 1{"0" * 400}}}'""": (0, "finite number"),
        """echo '{"score": -1}'""": (0, "--score-range"),
        "true": (0, "is not JSON of the form"),
    }
    for number, script in enumerate(cases):
        (desk / f"{number}.sh").write_text(script)
    found = outcomes("read n; . ./$n.sh", range(len(cases)))
    for outcome, (score, said) in zip(found, cases.values(), strict=True):
        assert outcome["score"] == score, outcome
        assert said in outcome["feedback"]


def running(mark):
    lines = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
    return any(mark in " ".join(line) for line in lines)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_hang_is_killed_with_all_that_it_started(desk, isolated):
    run = f"(setsid sleep {(mark := f'300.{os.getpid()}1')} &); sleep 300"
    [outcome] = outcomes(run, [{}], run_seconds=1, run_code_without_sandbox=not isolated)
    assert (outcome["score"], "time limit of 1 s" in outcome["feedback"]) == (0, True)
    wait_until(lambda: not running(mark))


def test_a_range_puts_a_score_between_0_and_1(desk):
    found = outcomes('read n; echo "{\\"score\\": $n}"', [-2, 2, 20], score_range=(8, -8))
    assert [each["score"] for each in found] == [0.625, 0.375, 0]


def test_a_printed_answer_is_scored_by_a_metric_or_a_judge(desk, upstream):
    rows = [{"input": "a", "answer": "yes", "n": 1}, {"input": "b", "answer": "no", "n": 2}]
    for metric in (Exact(), lambda row, answer: answer == row["answer"]):
        found = outcomes("grep -q '\"n\": ' && echo yes", rows, metric=metric)
        assert [each["score"] for each in found] == [1, 0]
    upstream.handler = lambda body: (200, completion('{"explanation": "Fair.", "score": 4}'))
    [judged] = outcomes("echo Perhaps so", rows[:1], metric=Judge("Is it kind?"))
    assert judged["score"] == 0.75
    assert "Perhaps so" in json.dumps(upstream.requests[0].body)


def test_the_command_line_gives_a_metrics_rows_as_in_the_file_less_the_answer(desk, capsys):
    rows = "".join(f"q{n},{'ab'[n % 2]},{n}\r\n" for n in range(9))
    Path("rows.csv").write_text(f"\ufeffquestion,label,id\r\n{rows}")
    run = """grep -qE '^{"question": "q[02468]", "id": "."}$' && echo a || echo b"""
    flags = "--val", "rows.csv", "--input", "question", "--metric", "exact", "--max-metric-calls"
    line = [each.replace("tasks.jsonl", "rows.csv") for each in evolve(run, *flags, "9")]
    status, answer, err = command(capsys, *line)
    assert (status, answer["seed_score"]) == (0, 1), err
    assert err.count("made no model call through FlashEvolve") == 1


def test_the_agent_gets_a_token_and_no_real_key(desk, monkeypatch, tmp_path):
    keys = {"OPENROUTER_API_KEY": "router-key-0123456789", "GROQ_API_KEY": "groq-key-0123456789"}
    others = {"MY_LLM": OPENAI_KEY, "HEADER": f"Bearer {ANTHROPIC_KEY}", "SEARCH_KEY": "s" * 20}
    for name, value in (keys | others).items():
        monkeypatch.setenv(name, value)
    Path(".env").write_text(f"OPENAI_API_KEY={OPENAI_KEY}\nREGION=north\n")
    run = f"read n; env | cat - .env > {tmp_path}/$n; echo $SEARCH_KEY $OPENAI_API_KEY; exit 3"
    passed = ["GROQ_API_KEY", "SEARCH_KEY"]
    found = outcomes(run, [0, 1], pass_env=passed, run_code_without_sandbox=True)
    assert found[0]["feedback"].endswith("[redacted] [redacted]")
    texts = [(tmp_path / name).read_text() for name in "01"]
    assert not any(x in texts[0] for x in (OPENAI_KEY, ANTHROPIC_KEY, keys["OPENROUTER_API_KEY"]))
    first, second = (dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE)) for text in texts)
    assert (
        first["MY_LLM"]
        == first["CODEX_API_KEY"]
        == first["OPENAI_API_KEY"]
        != second["OPENAI_API_KEY"]
    )
    assert first["OPENAI_API_BASE"] == first["ANTHROPIC_API_URL"].replace("anthropic", "openai/v1")
    assert (first["GROQ_API_KEY"], first["SEARCH_KEY"]) == (keys["GROQ_API_KEY"], "s" * 20)
    assert (first["REGION"], "127.0.0.1" in first["NO_PROXY"]) == ("north", True)


def test_a_service_that_is_not_set_up_is_not_offered(desk, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    assert outcomes("! env | grep ^ANTHROPIC_", [0], score="exit-code")[0]["score"] == 1


@NO_CALLS
def test_a_seed_that_fails_everywhere_stops_with_the_reason_and_resumes_once_mended(desk):
    options = {"trainset": ROWS[:3], "reflection_lm": "openai/reflector", "run_dir": "run"}
    with pytest.raises(RunFailed, match=r"(?s)`sh score.sh` failed on 3 of 3 validation.*score.sh"):
        evolve_agent("SKILL.md", run="sh score.sh", max_metric_calls=3, **options)
    Path("score.sh").write_text("""grep -q jam || echo '{"score": 1}'""")
    with pytest.warns(UserWarning, match="failed on 1 of 3 validation rows"):
        result = evolve_agent("SKILL.md", run="sh score.sh", max_metric_calls=6, **options)
    assert result.seed_score == pytest.approx(2 / 3)
    fe.replay("run")


def test_a_test_suite_that_is_read_as_json_is_pointed_to_its_exit_code(desk, upstream, capsys):
    status, _, err = command(capsys, *evolve("false"))
    assert status == 1 and "start again with --score exit-code" in err
    assert "Model: openai/reflector, the agent's own." in err


def test_a_killed_run_leaves_no_agent_and_pays_for_no_call_twice(
    desk, upstream, capsys, tmp_path, monkeypatch, isolated
):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    Path("one.jsonl").write_text(json.dumps(ROWS[0]))
    Path("detach.sh").write_text(f"setsid sleep {(mark := f'300.{os.getpid()}2')} &")
    twice = f"sh detach.sh; cat > row; for n in 1 2; do {PYTHON} agent.py < row; done"
    first = evolve(twice, "--val", "one.jsonl", "--max-metric-calls", "1")
    first += [] if isolated else ["--run-code-without-sandbox"]
    upstream.handler = lambda body: HANG if len(upstream.requests) > 1 else model(body)
    with subprocess.Popen([sys.executable, "-m", "flashevolve", *first]) as process:
        wait_until(lambda: upstream.hanging or process.poll() is not None)
        assert running(mark)
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not running(mark))
    upstream.handler = model
    status, answer, err = command(capsys, *first)
    assert (status, answer["seed_score"], answer["model_calls"]) == (0, 0, 2), err
    assert len(upstream.requests) == 3
    assert command(capsys, "replay", "run")[1]["agrees"]


def test_held_out_rows_from_python_lose_their_answers_too(desk):
    row = {"input": "a", "answer": "yes", "n": 1}
    job = prepare_agent(
        "SKILL.md", run="cat", trainset=[row], metric=Exact(), reflection_lm="openai/m"
    )
    scoring = AgentAlgorithm().scoring(job.workflow, job.workflow.seed, [row])
    assert (
        scoring.task.val[0]["stdin"] == job.workflow.task.val[0]["stdin"] == {"input": "a", "n": 1}
    )


def test_copies_of_a_task_stay_together_whatever_their_ids(desk):
    rows = [
        {"id": n, "ask": f"Task {n % 20}" + " " * (n > 80), "expected": "a"} for n in range(100)
    ]
    Path("copies.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    *sets, _ = load_tasks("copies.jsonl", None, None, 0)
    asked = [{row["stdin"]["id"] % 20 for row in each} for each in sets]
    assert sum(map(len, asked)) == 20 and all(asked)
    Path("ids.jsonl").write_text(
        "".join(f'{{"order_id": {n}, "expected": {n % 5}}}\n' for n in range(40))
    )
    *sets, _ = load_tasks("ids.jsonl", None, None, 0)
    assert len({row["input"] for each in sets for row in each}) == 40


def test_a_worker_process_serves_its_own_rollouts(desk, upstream):
    from flashevolve.adapters.executors import Processes

    found = outcomes(f"{PYTHON} agent.py", ROWS[:2], executor=Processes(workers=1))
    assert [each["feedback"] for each in found] == ["Remember tea.", "Remember jam."]
    assert {each.headers["authorization"] for each in upstream.requests} == {f"Bearer {OPENAI_KEY}"}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["evolve", "SKILL.md"], "--run .* or --evaluator"),
        (["evolve", "SKILL.md", "--run", "true"], "--tasks"),
        (evolve("true", "--model", "openai/m"), "chooses its own model"),
        (evolve(" "), "name the command"),
        (evolve(f"OPENAI_API_KEY={OPENAI_KEY} true"), "holds a key"),
        (evolve("true", "--score", "json", "--metric", "exact"), "--score answer"),
        (evolve("true", "--score", "exit-code", "--score-range", "0", "5"), "prints as JSON"),
        (evolve("true", "--project", "prompts"), "outside the project"),
        (evolve("true", "--pass-env", "UNSET"), "names of environment variables"),
        (["evolve", "SKILL.md", "--evaluator", "absent.py", "--model", "openai/m"], "absent.py"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(desk, capsys, arguments, said):
    status, answer, _ = command(capsys, *arguments)
    assert status == 2
    assert re.search(said, answer["error"])
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"run": ["./absent"]}, "no program"),
        ({"run_seconds": 0}, "above 0"),
        ({"score": "stdout"}, "one of json"),
        ({"trainset": []}, "empty"),
        ({"score_range": (1, 1)}, "two different"),
    ],
)
def test_a_mistake_in_python_is_named(desk, options, said):
    usual = {"run": "true", "trainset": ROWS, "reflection_lm": "openai/reflector"}
    with pytest.raises(ConfigError, match=said):
        prepare_agent("SKILL.md", **usual | options)
