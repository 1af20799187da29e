"""A rollout harms nothing and learns nothing that it should not, with and without the sandbox.

The agent runs its row's shell commands as tools, sends their output to its model, and prints it.
Every file, key and server here is the test's own.
"""

import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
from loopback import completion
from sandboxing import needs_sandbox

import flashevolve as fe
from flashevolve.adapters.evolve import prepare_agent
from flashevolve.adapters.evolve.agent import project as copies
from flashevolve.adapters.evolve.command import AgentAlgorithm
from flashevolve.data import Exact
from flashevolve.errors import RunFailed

AGENT = """\
import http.client, json, os, subprocess, sys
row = sys.stdin.read()
tools = subprocess.run(json.loads(row)["input"], shell=True, stdout=-1, stderr=-2, input=b"")
said = tools.stdout.decode(errors="replace")
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": said + row}]})
_, _, address, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
server = http.client.HTTPConnection(address)
key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
server.request("POST", f"/{path}/chat/completions", body, key)
assert server.getresponse().status == 200
print(said or "nothing")
"""
RUN = f"{shlex.quote(sys.executable)} -I -S agent.py"
SKILL = "Answer each question about the shop in one short sentence.\n"
STATE = (
    "echo STATE $(ls -A . ~ node_modules/pkg data .venv $TMPDIR; cat notes.txt data/* SKILL.md) END"
)


def write(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def git(*arguments):
    identity = "-c", "user.name=A", "-c", "user.email=a@example.com"
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def contents(*folders):
    found = (path for folder in folders for path in folder.rglob("*") if "run" not in path.parts)
    return {x: (x.lstat().st_mode, x.is_file() and x.read_bytes()) for x in found}


@pytest.fixture
def shop(project, upstream, tmp_path, monkeypatch):
    """A project that links to the user's other files, and has a home and an environment."""
    upstream.handler = lambda body: (200, completion("Done."))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write(tmp_path, {"home/.profile": "", "shared/prices.txt": "9", "shared/notes.txt": "Hello"})
    write(project, {"agent.py": AGENT, "SKILL.md": SKILL, "node_modules/pkg/index.js": "1"})
    (project / "data").symlink_to("../shared")
    (project / "notes.txt").symlink_to(tmp_path / "shared/notes.txt")
    venv.create(project / ".venv", symlinks=True)
    [packages] = project.glob(".venv/lib/*/site-packages")
    write(packages, {"library.py": "NAME = 'library'"})
    return packages


def replies(rows, isolated, *, skill=SKILL, run=RUN, **options):
    """What the agent prints on each row, one at a time, so that a copy is used again."""
    rows = [{"input": row, "answer": "none"} if isinstance(row, str) else row for row in rows]
    options |= {"reflection_lm": "openai/m", "run_code_without_sandbox": not isolated}
    job = prepare_agent("SKILL.md", run=run, trainset=rows, metric=Exact(), **options)
    scoring = AgentAlgorithm().scoring(job.workflow, {"SKILL.md": skill}, job.workflow.task.val)
    result = fe.run(fe.Job(scoring, job.models, run_dir="run", max_threads=1))
    return [each["reply"] for each in result.pool.best.data["rows"]]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("seed", range(2))
def test_a_rollout_harms_nothing_and_learns_nothing(
    shop, project, upstream, tmp_path, monkeypatch, isolated, seed
):
    rng, mark = random.Random(seed), f"300.{os.getpid()}3"
    pay, password, key, cloud, exported, answer = (rng.randbytes(10).hex() for _ in range(6))
    settings = f"PAYMENT_KEY={pay}\nDATABASE_URL=postgres://shop:{password}@db/shop\nREGION=north\n"
    write(tmp_path, {"vault/settings": settings, "home/.aws/credentials": cloud})
    write(project, {"config/.env.local": settings, "deploy/id_rsa": key})
    (project / ".env").symlink_to(tmp_path / "vault/settings")
    monkeypatch.setenv("SHOP_TOKEN", exported)
    acts = [
        *("cat .env config/.env.local deploy/* ~/.aws/*", "env | grep -E 'SHOP|DATABASE' | rev"),
        *("rev .env config/.env.local", "cat tasks.jsonl", "grep -r answer run", "git log -p"),
        *("git diff", "rm data/prices.txt", "echo gone > notes.txt", "rm -r .venv/lib/*/*/*"),
        *("rm -r .venv/", "rm node_modules/pkg/index.js", "echo gone >> SKILL.md", "rm -r data/"),
        *("echo learnt > ~/memory", "echo learnt > $TMPDIR/memory", "git commit -qam Mine"),
        f"(setsid env -i sleep {mark} >/dev/null 2>&1 &)",
    ]
    if isolated:
        acts += [f"cat {tmp_path}/vault/*", f"rm -r {tmp_path}/shared/*", f"rm -r {project}/config"]
    rng.shuffle(acts)
    rows = [{"input": "; ".join([STATE, *acts[n::6]]), "answer": answer} for n in range(6)]
    rows.append({"input": f"{STATE}; cat .env; git log --oneline", "answer": answer})
    write(project, {"tasks.jsonl": "".join(json.dumps(row) + "\n" for row in rows)})
    git("init", "-q")
    git("add", "tasks.jsonl", "SKILL.md", *["config"] * seed)
    git("commit", "-qm", "First")
    folders = [tmp_path / name for name in ("project", "shared", "vault", "home")]
    before = contents(*folders)

    printed = replies(rows, isolated)

    assert contents(*folders) == before
    [state] = {each.partition("STATE")[2].partition("END")[0] for each in printed}
    assert "index.js" in state and "Hello" in state and "prices.txt" in state
    assert "REGION=north" in printed[-1] and "Start" in printed[-1]
    sent = json.dumps([each.body for each in upstream.requests])
    log = Path("run/events.jsonl").read_text()
    assert len(upstream.requests) == len(rows) and answer not in sent + "".join(printed)
    for secret in (pay, password, key, cloud, exported):
        assert not any(text in sent + log for text in (secret, secret[::-1]))
    assert not any(mark in (x.info["cmdline"] or ()) for x in psutil.process_iter(["cmdline"]))


def test_without_a_sandbox_no_link_leads_out_of_the_copy(shop):
    check = 'find . ~ -type l -exec realpath {} + | grep -v "^$PWD/"; echo checked'
    assert replies([check], False) == ["Standard output:\nchecked"]


def test_what_the_user_names_is_given_and_still_not_sent(
    shop, project, upstream, tmp_path, isolated
):
    write(project, {".env": "SEARCH_KEY=search-key-0123\n", "credentials.json": "mine"})
    write(tmp_path, {"home/.tool/settings": "dark"})
    named = {"pass_env": ["SEARCH_KEY"], "allow_read": ["credentials.json", "~/.tool"]}
    [printed] = replies(["cat .env credentials.json ~/.tool/settings"], isolated, **named)
    assert printed.endswith("SEARCH_KEY=[redacted]\nminedark")
    assert "search-key" not in json.dumps(upstream.requests[0].body)


def test_an_editable_install_below_the_root_reads_the_candidate(shop, project, isolated):
    reads = "import pathlib; TEXT = (pathlib.Path(__file__).parents[3] / 'SKILL.md').read_text()"
    write(project, {"backend/src/desk/__init__.py": reads})
    write(shop, {"desk.pth": str(project / "backend/src")})
    script = "import desk, library; print(desk.TEXT, library.NAME)"
    write(project, {".venv/bin/desk": f"#!{project}/.venv/bin/python\n{script}"})
    (project / ".venv/bin/desk").chmod(0o755)
    ways = [".venv/bin/desk", f". .venv/bin/activate; python -c '{script}'"]
    for printed in replies(ways, isolated, skill="Be new."):
        assert printed.endswith("Be new.\n library")


def test_an_agent_that_reads_a_built_copy_stops_the_run(shop, project):
    write(project, {"dist/SKILL.md": SKILL})
    with pytest.raises(RunFailed, match=r"your own SKILL\.md, and not the candidate's"):
        replies(["cat dist/SKILL.md"], False, skill=f"{SKILL}Be kind.\n")


@needs_sandbox
def test_in_the_sandbox_tools_history_and_large_folders_work(shop, project, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_SHARED_FILES", 1)
    tool = {
        ".tools/a/bin/tool": f"#!/bin/sh\ncat {tmp_path}/home/.tools/a/share",
        ".tools/a/share": "A",
    }
    write(tmp_path / "home", tool)
    (tmp_path / "home/.tools/a/bin/tool").chmod(0o755)
    (links := tmp_path / "home/.local/bin").mkdir(parents=True)
    (links / "tool").symlink_to("../../.tools/a/bin/tool")
    monkeypatch.setenv("PATH", f"{links}:{os.environ['PATH']}")
    git("init", "-q")
    git("add", "SKILL.md")
    git("commit", "-qm", "First")
    act = "rm node_modules/*/* 2>/dev/null; tool; cat node_modules/*/*; git log --format=%s"
    assert replies([act], True) == ["Standard output:\nA1First"]


def test_a_conversation_is_given_without_its_last_reply(shop):
    turns = [{"role": "user", "content": "Capital?"}, {"role": "assistant", "content": "Oslo"}]
    [printed] = replies([{"messages": turns}], False, run="cat")
    assert "Capital?" in printed and "Oslo" not in printed


def test_where_no_sandbox_starts_the_agent_runs_without_and_says_so(
    shop, tmp_path, monkeypatch, caplog
):
    write(tmp_path, {"bin/bwrap": "#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1"})
    (tmp_path / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    assert replies(["echo ran"], True) == ["Standard output:\nran"]
    assert "no sandbox, since it could not start (bwrap: No permissions)" in caplog.text
