"""Every command that spends or scores, on one small task, at a server that keeps its own bill."""

import json
import random
import re
import shlex
import sys
from pathlib import Path

import attrs
import billing
import pytest
from loopback import completion
from sandboxing import needs_sandbox

from flashevolve.cli import main

PRICE = ",".join(map(str, billing.PRICE))
AGENT = """\
import json, os, socket, sys
question = json.load(sys.stdin)["input"]
turns = [{"role": "system", "content": open("prompt.md").read()}]
body = json.dumps({"model": "task", "messages": [*turns, {"role": "user", "content": question}]})
_, _, address, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
with socket.create_connection(address.split(":")) as server:
    server.sendall(f"POST /{path}/chat/completions HTTP/1.0\\r\\nContent-Length: {len(body)}\\r\\n"
        f"Authorization: Bearer {os.environ['OPENAI_API_KEY']}\\r\\n\\r\\n{body}".encode())
    reply = json.loads(server.makefile().read().partition("\\n\\n")[2])
print(reply["choices"][0]["message"]["content"])
"""

_OPTIMIZE = "optimize train.jsonl --val val.jsonl --test test.jsonl --prompt Answer."
_OPTIMIZE += " --model openai/task --reflection-model openai/"
SEARCHES = {
    "default": f"{_OPTIMIZE}lessons",
    "paper": f"{_OPTIMIZE}paper --search paper",
    "ace": f"{_OPTIMIZE}ace --algorithm ace --epochs 2",
    "harness": f"{_OPTIMIZE}harness --algorithm meta-harness --harness seed.py --candidates 1",
    "agent": "evolve prompt.md --tasks train.jsonl --val val.jsonl --test test.jsonl --score answer"
    f" --reflection-model openai/lessons --run {shlex.quote(f'{sys.executable} -I -S agent.py')}",
}
EVAL = "eval test.jsonl --prompt-file prompt.md --model openai/task"


def searches(seeds=(0,)):
    """Pair each search with seeds. Those that start processes get only the first."""
    quick = [(name, seed) for name in ("default", "paper", "ace") for seed in seeds]
    return [*quick, pytest.param("harness", seeds[0], marks=needs_sandbox), ("agent", seeds[0])]


def harness(opening):
    return billing.PLAIN.format(f"{opening!r} + text")


def rules(topics):
    return [f"On topic {n}, say w{n}x." for n in topics]


def write_rows(name, count, topics=4):
    rows = (
        {"input": f"{name} question {n} on topic {n % topics}.", "answer": f"w{n % topics}x"}
        for n in range(count)
    )
    Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_project(*, train=8, val=8, test=12):
    for name, count in (("train", train), ("val", val), ("test", test)):
        write_rows(name, count)
    Path("prompt.md").write_text("Answer.\n")
    Path("agent.py").write_text(AGENT)
    Path("seed.py").write_text(harness(""))


@attrs.define
class Provider:
    """Answers by the model's name. `hidden` is the mean of the reasoning tokens that it adds.

    A reflection adds the rule of every topic that it sees. `judge` grades a request's material.
    """

    rng: random.Random = attrs.field(default=0, converter=random.Random)
    hidden: int = 0
    judge: object = None
    tokens: int = 0
    cost: float = 0.0
    calls: list = attrs.Factory(list)

    def __call__(self, body):
        asked = "\n".join(str(message["content"]) for message in body["messages"])
        self.calls.append(name := body["model"])
        text, finish = self._said(name, asked), "stop"
        length = len(text) // 4 + 1 + int(self.hidden * self.rng.uniform(0.5, 1.5))
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        if limit and length > limit:
            text, finish, length = "", "length", limit
        prompt = len(asked) // 4 + 8
        self.tokens += prompt + length
        self.cost += (prompt * billing.PRICE[0] + length * billing.PRICE[1]) / 1e6
        usage = {"prompt_tokens": prompt, "completion_tokens": length}
        return 200, {**completion(text, finish), "usage": usage}

    def _said(self, name, asked):
        if name.startswith("judge"):
            return self.judge(asked)
        if name in ("lessons", "paper"):
            seen = sorted(set(re.findall(r"[oO]n topic (\d+)", asked)))
            return "\n".join(["```", "Answer.", *rules(seen), "```"])
        if name == "harness":
            source = harness(" ".join(rules(range(4))) + f" Note {len(self.calls)}. ")
            return f"{json.dumps({'tool': 'submit', 'name': 'rules'})}\n```python\n{source}```\n"
        if name == "program":
            return f"```python\nVALUE = {len(self.calls)}\n```"
        return billing.said(name, asked, 0)


def command(capsys, line, status=0):
    """Run a command in this process, and return its JSON and its standard error."""
    capsys.readouterr()
    code = main([*shlex.split(line), "--json"])
    out, err = capsys.readouterr()
    assert code == status, err
    return json.loads(out), err
