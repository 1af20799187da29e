"""Programs as models. The coding CLIs are stood in for by scripts that print what they do."""

import json
import os
import shlex
import sys
from pathlib import Path

import psutil
import pytest
import quiz
import trio
from loopback import serve

import flashevolve as fe
from flashevolve.adapters.evaluation import evaluate
from flashevolve.cli import main
from flashevolve.errors import (
    ConfigError,
    ModelUnavailable,
    RequestRefused,
    RunFailed,
    TransientError,
)
from flashevolve.models.model import connect

# It notes how it was started, and then does as the test's `behaviour` says.
PROGRAM = """\
#!{python} -IS
import json, os, sys
text = sys.stdin.read()
files = [x.rpartition("=")[2] for x in sys.argv[1:] if "=/" in x]
started = dict(arguments=sys.argv[1:], input=text, folder=os.getcwd(), seen=os.listdir(),
               variables=dict(os.environ), files=[open(x).read() for x in files])
with open({starts!r}, "a") as log:
    log.write(json.dumps(started) + "\\n")
{behaviour}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a program on PATH, and return a function that lists its starts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (log := tmp_path / "starts").touch()

    def installed(behaviour, name="model"):
        source = PROGRAM.format(python=sys.executable, starts=str(log), behaviour=behaviour)
        (tmp_path / name).write_text(source)
        (tmp_path / name).chmod(0o755)
        return lambda: list(map(json.loads, log.read_text().splitlines()))

    return installed


async def ask(name, *turns, **settings):
    messages = tuple({"role": role, "content": text} for role, text in turns or [("user", "Hi")])
    backend = connect(fe.Model(name))
    await backend.open()
    return await backend.complete(fe.Request(messages, **settings))


async def test_the_prompt_goes_to_stdin_in_an_empty_folder_with_no_shell(install):
    starts = install("print('Oslo é')")
    Path("notes.txt").touch()
    asked = "--help $(touch made) `x` é " * 20_000
    name = "command/./model '$HOME *' notes.txt"
    reply = await ask(name, ("system", "Be brief."), ("user", asked))
    [start] = starts()
    assert reply.text == "Oslo é"
    assert start["input"] == f"Be brief.\n\n{asked}"
    assert start["arguments"] == ["$HOME *", str(Path("notes.txt").absolute())]
    assert start["seen"] == [] and not Path(start["folder"]).exists()


async def test_a_conversation_is_labelled_and_a_schema_is_put_in_words(install):
    starts = install("print('{}')")
    turns = ("user", "2?"), ("assistant", "even"), ("user", "3?")
    await ask("command/model", *turns, schema={"type": "object"})
    text = starts()[0]["input"]
    assert text.startswith("User: 2?\n\nAssistant: even\n\nUser: 3?")
    assert text.endswith('{"type": "object"}\n\nAssistant:')


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ("the line dropped", TransientError),
        ("Error code: 429", TransientError),
        ("Server is limiting requests (not your usage limit)", TransientError),
        ("Not logged in", ModelUnavailable),
        ("You have hit your usage limit", ModelUnavailable),
        ("error: unknown option -z", ModelUnavailable),
        ("unexpected status 401", ModelUnavailable),
        ("Prompt is too long", RequestRefused),
        ("user: not logged in?\nthinking\nthe line dropped", TransientError),
    ],
)
async def test_a_failure_is_typed_and_shows_stderr(install, said, kind):
    install(f"print('half a reply'); sys.exit({said!r})")
    with pytest.raises(kind, match="exited with status 1") as raised:
        await ask("command/model")
    assert said in str(raised.value)


async def test_a_key_in_stderr_is_not_passed_on(install, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "made-up-0123456789")
    install("print(os.environ['SOME_KEY'], file=sys.stderr)")
    reply = await ask("command/model")
    assert reply.fault == "empty" and reply.note.endswith("[redacted]")


async def test_what_cannot_be_sent_or_kept_is_refused(install):
    install("print('x' * (9 << 20))")
    with pytest.raises(RequestRefused, match="over 4 MB"):
        await ask("command/model")
    with pytest.raises(RequestRefused, match="no images"):
        await ask("command/model", ("user", [{"type": "image_url", "image_url": {"url": "x"}}]))
    with pytest.raises(ModelUnavailable, match="no program 'absent-model'"):
        await ask("command/absent-model")


@pytest.mark.parametrize(
    "line", ["m 'open", " ", "m | head", "m --api-key hunter2", "env MY_API_KEY=hunter2 m"]
)
def test_a_command_that_cannot_work_or_holds_a_key_is_refused(line):
    with pytest.raises(ConfigError) as raised:
        connect(fe.Model(f"command/{line}"))
    assert "hunter2" not in str(raised.value)


async def test_cancelling_ends_even_a_detached_child(install, tmp_path):
    install(
        "import subprocess\n"
        "child = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "open('ids', 'w').write(f'{os.getpid()} {child.pid}')\n"
        f"os.replace('ids', {str(tmp_path / 'ids')!r})\n"
        "child.wait()"
    )
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask, "command/model")
        while not Path("ids").exists():
            await trio.sleep(0.02)
        nursery.cancel_scope.cancel()
    assert not any(psutil.pid_exists(int(each)) for each in Path("ids").read_text().split())


def test_a_program_that_hangs_is_ended_at_the_timeout(install):
    install("import time; time.sleep(600)")
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(RunFailed, match="not answered"):
        evaluate([{"input": "2?", "answer": "2"}], "Say.", fe.Model("command/model", timeout=1))
    assert set(psutil.Process().children(recursive=True)) <= before


CLAUDE = {"type": "result", "is_error": False, "result": "Oslo", "stop_reason": "end_turn"}
CLAUDE["usage"] = {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 10}
CODEX = [
    {"type": "error", "message": "Reconnecting... 2/5"},
    {"type": "item.completed", "item": {"type": "agent_message", "text": "Oslo"}},
    {
        "type": "turn.completed",
        "usage": {"input_tokens": 100, "cached_input_tokens": 60, "output_tokens": 10},
    },
]


def printing(*events, status=0):
    lines = "\n".join(map(json.dumps, events))
    return f"print({lines!r}); sys.exit({status})"


@pytest.mark.parametrize(
    ("name", "program", "events", "key"),
    [
        ("claude-code", "claude", [CLAUDE], "ANTHROPIC_API_KEY"),
        ("codex", "codex", CODEX, "CODEX_API_KEY"),
    ],
)
async def test_a_coding_cli_reports_its_tokens_and_gets_no_key(
    install, monkeypatch, name, program, events, key
):
    monkeypatch.setenv(key, "made-up")
    starts = install(printing(*events), program)
    reply = await ask(f"{name}/--odd", ("system", "Be brief."), ("user", "Norway?"))
    [start] = starts()
    counts = reply.prompt_tokens, reply.cached_tokens, reply.completion_tokens
    assert (reply.text, counts) == ("Oslo", (100, 60, 10))
    assert start["input"] == "Norway?" and "Be brief." in start["files"][0]
    assert "--model=--odd" in start["arguments"] and "brief" not in str(start["arguments"])
    assert start["seen"] == [] and key not in start["variables"]


async def test_claude_code_acts_on_nothing_in_a_prompt(install):
    starts = install(printing(CLAUDE), "claude")
    await ask("claude-code/sonnet", ("user", "/clear @notes.txt"))
    [start] = starts()
    assert start["input"] == "User: /clear @notes.txt" and "--tools=" in start["arguments"]
    assert start["variables"]["CLAUDE_CODE_DISABLE_ATTACHMENTS"] == "1"


async def test_a_coding_clis_error_is_no_reply(install):
    failed = {**CLAUDE, "is_error": True, "api_error_status": 429, "result": "Request rejected"}
    install(printing(failed), "claude")
    with pytest.raises(TransientError, match="Request rejected") as raised:
        await ask("claude-code/sonnet")
    assert raised.value.overloaded
    failed = {"type": "turn.failed", "error": {"message": "unexpected status 401 Unauthorized"}}
    install(printing(CODEX[1], failed, status=1), "codex")
    with pytest.raises(ModelUnavailable, match="log in to codex"):
        await ask("codex/gpt-6.2-sol")


@pytest.fixture
def command(install, monkeypatch, capsys):
    monkeypatch.setattr("flashevolve.cli.optimize.FEW_ROWS", 0)
    quiz.write(Path("quiz.csv"), quiz.rows("all", 60))

    def run(line, status=0):
        code = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert code == status, err
        return out + err

    with serve(quiz.answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        yield run


SEARCH = "optimize quiz.csv --model openai/m --reflection-model command/model --run-dir run"


def test_a_folder_never_runs_its_command_unasked(install, command):
    starts = install("print('No change is needed.')")
    command(f"{SEARCH} --dry-run")
    assert not starts()
    assert "estimated from the length" in command(f"{SEARCH} --max-metric-calls 80")
    assert (made := len(starts()))
    for reader in ("show", "replay", "report", "export"):
        command(f"{reader} run")
    for line in ("resume run --max-metric-calls 200", "fork run", "optimize quiz.csv --from run"):
        assert "the command `model`" in command(line, status=2)
    command(f"{SEARCH} --max-metric-calls 80")
    assert len(starts()) == made
    command("fork run --max-metric-calls 60 --trust")
    assert len(starts()) > made


def test_a_cap_says_when_it_cannot_hold(install, command):
    starts = install("print('No change is needed.')")
    capped = f"{SEARCH} --price 1,1 --max-cost 1 --max-metric-calls 60"
    assert "--reflection-price" in command(capped, status=2)
    assert "cannot hold" in command(f"{capped} --reflection-price 3,15", status=2)
    assert not starts()
    said = command(f"{capped} --reflection-price 0,0 --max-tokens 1000000")
    assert "cap on tokens may be passed" in said and starts()
