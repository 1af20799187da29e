"""Each page's commands and snippets run as written, in order, against servers on loopback."""

import ast
import asyncio
import contextlib
import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import example_model
import loopback
import pytest
import trio
from sandboxing import why_no_sandbox

from flashevolve._util import registry
from flashevolve.cli import main

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = [*MANUAL, ROOT / "examples/paper/README.md"]
# Other tests cover these: they install packages, download a model or data, or take minutes.
ELSEWHERE = re.compile(
    r"^(pip|pytest|python benchmarks/|python -m (benchmarks|examples.paper)|WORLD_)"
    r"|local/|hf:|=\.\.\."
)
NEED_A_SANDBOX = ("evolve-a-program", "meta-harness")
AGENT = runpy.run_path(str(ROOT / "examples/agent/demo.py"))
PROGRAM = runpy.run_path(str(ROOT / "examples/evolve_program/run.py"))


def blocks(page):
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def answer(body):
    messages = body["messages"]
    first, last = messages[0]["content"], messages[-1]["content"]
    if "tools" in body:
        said = AGENT["act"](messages)
        return 200, loopback.completion(said.pop("content"), **said)
    if "# Refund desk" in last:
        return 200, loopback.completion(AGENT["reflect"](last)["content"])
    if "EVOLVE-BLOCK" in last:
        return 200, loopback.completion(PROGRAM["stand_in"](messages))
    if "Above is a playbook" in first or '"operations"' in first + last:  # any of ACE's roles
        lesson = {"type": "ADD", "section": "others", "content": "Say positive or negative."}
        said = {"final_answer": "positive", "operations": [lesson]}
        return 200, loopback.completion(json.dumps(said))
    status, reply = example_model.answer(body)
    if "[[ ## sentiment ## ]]" in first:  # DSPy's form of an answer
        reply["choices"][0]["message"]["content"] = (
            f"[[ ## sentiment ## ]]\n{reply['choices'][0]['message']['content']}"
        )
    return status, reply


class Reader:
    """Follows a page as a user would, in one shell and one Python session."""

    def __init__(self, monkeypatch, servers):
        self.monkeypatch, self.servers = monkeypatch, servers
        self.module = type(sys)("manual")
        monkeypatch.setitem(sys.modules, "manual", self.module)

    def serve(self):
        server = self.servers.enter_context(loopback.serve(answer))
        server.pages["/v1/models"] = 200, {"data": [{"id": "Qwen/Qwen3-8B"}]}
        return server.url

    def follow(self, language, block):
        if name := re.match(r"# (\w+\.\w+)\n", block):
            Path(name[1]).write_text(block)
        else:
            getattr(self, language)(block)

    def sh(self, block):
        for line in block.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True) or [None]
            if program is None or ELSEWHERE.search(line):
                continue
            if program == "flashevolve":
                assert main(arguments) == 0, line
            elif program == "cd":
                self.monkeypatch.chdir(*arguments)
            elif program == "export":  # each address that it names gets a server of ours
                setting = re.sub(r"http://[^,]+", lambda _: self.serve(), *arguments)
                self.monkeypatch.setenv(*setting.split("=", 1))
            else:
                subprocess.run(line, shell=True, check=True)

    def python(self, block):
        names = vars(self.module)
        before = set(names)
        code = compile(block, "<manual>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(pending := eval(code, names)):

            async def finish():
                await pending

            trio.run(finish) if "trio." in block else asyncio.run(finish())
        for name in set(names) - before:
            if name.startswith("test_"):
                names[name]()

    def toml(self, block):
        """Install a package that has these entry points."""
        lines = []
        for group, entries in tomllib.loads(block)["project"]["entry-points"].items():
            lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
        (folder := Path("mine-1.dist-info")).mkdir()
        (folder / "METADATA").write_text("Name: mine\nVersion: 1\n")
        (folder / "entry_points.txt").write_text("\n".join(lines))
        self.monkeypatch.syspath_prepend(Path.cwd())
        registry._entries.cache_clear()
        self.servers.callback(registry._entries.cache_clear)


def name_of(page):
    return page.parent.name if "examples" in page.relative_to(ROOT).parts else page.stem


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=name_of)
def test_the_page_runs_as_written(page, tmp_path, monkeypatch):
    if page.stem in NEED_A_SANDBOX and why_no_sandbox():
        pytest.skip(why_no_sandbox())
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with contextlib.ExitStack() as servers:
        reader = Reader(monkeypatch, servers)
        monkeypatch.setenv("OPENAI_BASE_URL", reader.serve())
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        for language, block in blocks(page):
            reader.follow(language, block)


def test_the_manual_stays_short():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) < 25_000
