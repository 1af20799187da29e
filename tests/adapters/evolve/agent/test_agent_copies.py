import contextlib
import gc
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from flashevolve.adapters.evolve.agent import project as snapshot
from flashevolve.adapters.evolve.agent.project import Conditions, Contents, Project
from flashevolve.errors import ConfigError

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@contextlib.contextmanager
def lent(project, files, **conditions):
    with project.snapshot(Conditions(isolated=False, **conditions)).copy_with(files) as copy:
        yield copy.project


def write(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def contents(folder):
    return {
        str(path.relative_to(folder)): (
            path.lstat().st_mode,
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
    }


def git(folder, *arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def test_whatever_a_rollout_does_the_next_gets_a_fresh_copy(project):
    write(project, {"a.md": "old", "same.txt": "1234", "d/e/f.txt": "f", "g/h": "h", "run.sh": "x"})
    (project / "run.sh").chmod(0o755)
    (project / "link").symlink_to(project / "same.txt")
    before, lender = contents(project), Project(root=project)
    with lent(lender, {"a.md": b"new", "run.sh": b"y"}) as copy:
        assert (copy / "a.md").read_text() == "new"
        assert os.access(copy / "run.sh", os.X_OK)
        (copy / "link").write_text("4321")
        shutil.rmtree(copy / "d")
        (copy / "d").symlink_to(project / "g")
        (copy / "g/h").unlink()
        write(copy, {"g/h/i": "now a folder", "new/deep/file": ""})
        (copy / "new/deep").chmod(0)
    with lent(lender, {}) as again:
        fresh = contents(again)
        assert (again, fresh.pop("link")[1]) == (copy, Path("same.txt"))
        assert fresh == {name: each for name, each in before.items() if name != "link"}
        shutil.rmtree(again)
    with lent(lender, {}) as again:
        assert contents(again).keys() == before.keys()
    assert contents(project) == before


def test_only_what_changed_is_copied_again(project, monkeypatch):
    write(project, {f"{n % 10}/{n}.txt": "text" for n in range(100)})
    lender, copied, copy2 = Project(root=project), [], shutil.copy2
    with lent(lender, {}) as first, lent(lender, {}) as second:
        (first / "3/13.txt").write_text("else")
        assert (second / "3/13.txt").read_text() == "text"
    write(project, {"3/13.txt": "the user edits it meanwhile"})
    monkeypatch.setattr(shutil, "copy2", lambda *a, **k: copied.append(a[1]) or copy2(*a, **k))
    with lent(lender, {}), lent(lender, {}):
        assert copied == [first / "3/13.txt"]
        assert copied[0].read_text() == "text"


@needs_git
def test_what_is_left_out(project):
    write(project, {".gitignore": "data/\nout/\n.env\n", "a.md": "a", "big.bin": "", "out/x": "x"})
    git(project, "init", "-q")
    git(project, "add", ".")
    git(project, "commit", "-qm", "First")
    write(project, {f"data/{n}.md": "d" for n in range(5)})
    write(project, {"web/node_modules/m/i.js": "", ".venv/pyvenv.cfg": "", "__pycache__/a.pyc": ""})
    write(project, {"runs/1/events.jsonl": '{"flashevolve":"log"}', "logs/events.jsonl": "{}"})
    write(project, {".env": "A=1\r\nexport OPENAI_API_KEY = real\r\nOPENAI_API_KEY_NOTE=2"})
    before, lender = contents(project), Project(root=project, leave_out=("*.bin",))
    with lent(lender, {"a.md": b"b", "data/1.md": b"new"}) as copy:
        assert not any((copy / name).exists() for name in ("big.bin", "__pycache__", "runs/1"))
        assert (copy / "logs/events.jsonl").exists()
        assert (copy / ".env").read_bytes() == b"A=1\r\nOPENAI_API_KEY_NOTE=2"
        assert not any(path.is_symlink() for path in copy.rglob("*"))
        assert [(copy / f"data/{n}.md").read_text() for n in (0, 1)] == ["d", "new"]
        assert git(copy, "diff", "--name-only").split() == ["a.md", "big.bin"]
        assert git(copy, "remote") == ""
        git(copy, "commit", "-qam", "Second")
    with lent(lender, {}) as copy:
        assert git(copy, "log", "--format=%s").split() == ["First"]
        assert (copy / "data/1.md").read_text() == "d"
    assert contents(project) == before


def test_a_project_that_is_too_large_is_refused_with_the_cause(project, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_FILES", 10)
    write(project, {"a.md": "", **{f"photos/{n}": "" for n in range(20)}})
    with pytest.raises(ConfigError, match=r"over 10 files.*in photos.*--leave-out"):
        Contents(Project(root=project), Conditions(isolated=False))
    smaller = Project(root=project, leave_out=("photos",))
    assert list(Contents(smaller, Conditions(isolated=False)).entries) == ["a.md"]


def test_copies_are_deleted_after_use_and_after_a_kill(project):
    temporary = project.with_name("temporary")
    write(temporary, {"flashevolve-scratch-killed/snapshot/a": "", "other/snapshot/a": ""})
    first, second = Project(root=project), Project(root=project)
    with lent(first, {}) as copy, lent(second, {}):
        assert copy.exists()
        assert len(list(temporary.iterdir())) == 3
    del first, second
    gc.collect()
    assert [each.name for each in temporary.iterdir()] == ["other"]


def test_only_the_secrets_are_taken_out_of_settings(project):
    kept = (
        "MODEL=claude-sonnet-5-5\nMAX_TOKENS=4000\nDB=sqlite:///a.db\nSEARCH_KEY=mine\n# A note\n"
    )
    secret = (
        'PEM="-----BEGIN PRIVATE KEY-----\nabc\n-----END PRIVATE KEY-----"\n'
        "DATABASE_URL=postgres://db/shop\nPAY=Zx81kQ0pLm42vTn7Ya93Bc\n# OLD_TOKEN=expired\n"
        "OPENAI_BASE_URL=http://127.0.0.1:1\n"
    )
    settings = {"env": {"OPENAI_BASE_URL": "x", "A_TOKEN": "abc", "A": "b"}, "apiKeyHelper": "get"}
    write(project, {"api/.env": kept + secret, ".claude/settings.json": json.dumps(settings)})
    with lent(
        Project(root=project), {}, passed=["SEARCH_KEY"], replaced=["OPENAI_BASE_URL"]
    ) as copy:
        assert (copy / "api/.env").read_text() == kept
        assert json.loads((copy / ".claude/settings.json").read_text()) == {"env": {"A": "b"}}


def test_backups_give_away_neither_answers_nor_secrets(project):
    rows, secret = "input,answer\nWhich colour?,red\n", 'db_password = "hunter2"\n'
    files = dict.fromkeys(["tasks.csv.bak", "tasks.csv~", "OLD.CSV"], rows)
    files |= dict.fromkeys([".env~", "a.env.old", "secrets.toml.bak", "prod.tfvars"], secret)
    write(project, {**files, "other.csv.bak": "input,answer\nWhich size?,big\n"})
    with lent(Project(root=project, answers=(("Which colour?", "red"),)), {}) as copy:
        seen = "".join(each.read_text() for each in copy.iterdir() if each.is_file())
    assert "Which size?" in seen and "Which colour?" not in seen and "hunter2" not in seen


def test_the_digest_changes_with_the_agent_and_not_with_what_evolves(project):
    def digest(**files):
        write(project, files)
        lender = Project(root=project)
        return lender.snapshot(Conditions(isolated=False, evolving=["prompt"])).digest

    assert digest(agent="1", prompt="1") == digest(prompt="2") != digest(agent="2")
