# ruff: noqa: E501
"""The commands, Python calls and scripted model behind the runs in `release_0_1/`.

The model's replies are untidy on purpose, and it refuses long prompts, so that the logs hold the
release's prompts, its clipping and its reading of replies.
"""

import json
import re
import zlib

from loopback import completion

from flashevolve.adapters import ace, gepa, meta_harness

TOPICS = ["billing", "login", "parcel", "refund", "outage", "invoice", "coupon", "export"]
MODELS = {"task_lm": "openai/task", "reflection_lm": "openai/reflector"}
_LONGEST_PROMPT = {"gepa": 2_600, "ace": 3_600, "meta-harness": 7_000}
_TOO_LONG = 400, {"error": {"code": "context_length_exceeded", "message": "Too long."}}


def rows(count, start=0):
    """Tickets whose desk follows from their topic. One in five is long enough to be cut."""

    def row(number):
        topic = TOPICS[number % len(TOPICS)]
        padding = " Ça dure depuis des jours." * 110 * (number % 5 == 1)
        return {"input": f"Ticket {number}: my {topic} is wrong.{padding}", "answer": desk(topic)}

    return [row(number) for number in range(start, start + count)]


def desk(topic):
    return f"desk-{'ABCDEFGH'[TOPICS.index(topic)]}"


def lesson(topic):
    return f"Send {topic} tickets to {desk(topic)}."


def command(algorithm, calls, *flags):
    """Write the examples to the current folder, and return the arguments of `flashevolve`."""
    sizes = {"gepa": (16, 16), "ace": (12, 4), "meta-harness": (6, 3)}[algorithm]
    for name, examples in ("train", rows(sizes[0])), ("val", rows(sizes[1], 102)):
        with open(f"{name}.jsonl", "w") as file:  # noqa: PTH123
            file.writelines(json.dumps(row) + "\n" for row in examples)
    return [
        *("optimize", "train.jsonl", "--val", "val.jsonl", "--algorithm", algorithm),
        *("--prompt", "Route the ticket.", "--metric", "contains", "--run-dir", "run"),
        *("--model", MODELS["task_lm"], "--reflection-model", MODELS["reflection_lm"]),
        *("--max-metric-calls", str(calls), *flags),
    ]


def gepa_call(calls, **options):
    seed = {"prompt": "Route the ticket.\nName one desk.\nBe brief."}
    data = {"trainset": rows(16), "valset": rows(16, 102)}
    return gepa.optimize(seed, **data, **MODELS, max_metric_calls=calls, run_dir="run", **options)


def ace_call(calls, **options):
    options |= {"instruction": "Route the ticket.", "max_metric_calls": calls, "run_dir": "run"}
    return ace.optimize(rows(8), rows(4, 102), **MODELS, epochs=2, learners=4, **options)


def harness_call(calls, **options):
    options |= {"instruction": "Route the ticket.", "max_metric_calls": calls, "run_dir": "run"}
    return meta_harness.optimize(rows(6), rows(3, 102), **MODELS, candidates=1, **options)


CALLS = {
    "gepa_finished": ("gepa", 420, gepa_call, {"proposers": 2}),
    "gepa_sync": ("gepa", 90, gepa_call, {"staleness": "sync"}),
    "gepa_compact": ("gepa", 70, gepa_call, {"compact": True}),
    "ace_finished": ("ace", 30, ace_call, {}),
    "ace_compact": ("ace", 16, ace_call, {"compact": True}),
    "harness_finished": (
        "meta-harness",
        60,
        harness_call,
        {"staleness": "reflective", "proposers": 2},
    ),
    "harness_compact": ("meta-harness", 12, harness_call, {"compact": True}),
}
"""Runs that a Python call finished: the algorithm, its metric calls, the call and its options."""

COMMANDS = {
    "gepa_killed": ("gepa", 900, ()),
    "ace_killed": ("ace", 40, ()),
    "harness_killed": ("meta-harness", 24, ("--candidates", "1", "--proposers", "2")),
}
"""Runs of the command line that were killed: the algorithm, its metric calls and more flags."""


def model(algorithm):
    """A handler for `loopback.serve` whose reply depends only on the request."""
    solve, reflect = {
        "gepa": (_route, _reflect),
        "ace": (_generate, _curate),
        "meta-harness": (_route, _propose),
    }[algorithm]

    def handler(body):
        text = "\n".join(message["content"] for message in body["messages"])
        if body["model"] != "task" and len(text) > _LONGEST_PROMPT[algorithm]:
            return _TOO_LONG
        said = (solve if body["model"] == "task" else reflect)(text, body["messages"])
        return 200, completion(*said) if isinstance(said, tuple) else completion(said)

    return handler


def _pick(text, options):
    return options[zlib.crc32(text.encode()) % len(options)]


def _topics(text):
    return re.findall(r"my (\w+) is wrong", text)


def _route(text, messages):
    topic = (_topics(text) or ["billing"])[-1]
    # Most lessons gain nothing on the validation rows, which is what starts a sifting.
    hopeless = topic in TOPICS[:6] and re.search(rf"Ticket 1\d\d: my {topic}", text)
    answer = desk(topic) if desk(topic) in text and not hopeless else "the front office"
    return _pick(text, [answer, f"<think>Is it {topic}?</think>\n{answer}", f"**{answer}**"])


def _reflect(text, messages):
    if "```" not in text:  # the prompt for tiny models
        return f"{lesson((_topics(text) or TOPICS)[0])} And then some"
    current, rest = re.search(r"```\n(.*?)\n```(.*)", text, re.DOTALL).groups()
    if "## Proposal" in text:
        added = "\n".join(dict.fromkeys(re.findall(r"^(?:Send|Stay) .*", rest, re.MULTILINE)))
        block = f"```add\n{added}\n```"
        return _pick(text, [block, f"<think>```add\nNo.\n```</think>\nSo:\n{block}"])
    if not (new := [topic for topic in _topics(rest) if lesson(topic) not in current]):
        return _pick(text, ["I'm sorry, but I can't help with that.", f"```\n{current}\nSmile.```"])
    better = f"{current}\n{lesson(new[0])}\nStay calm about {new[0]}."
    return _pick(
        text,
        [
            f"```\n{better}\n```",
            f"<think>Try ```\nthis\n```?</think>\nHere it is:\n```text\n{better}\n```\nGood luck!",
            f"The old one:\n```\n{current}\n```\nThe new instruction:\n```markdown\n{better}\n```",
            f"Hmm, the desks.</think>\n\n````\n{better}\n````",
            f"```\r\n{better}\r\n```",
            (f"```\n{better}", "length"),
        ],
    )


def _untidy(text, fields):
    plain = json.dumps(fields)
    forms = [plain, f"```json\n{plain}\n```", f"<think>{{}}</think>\nSure: {plain[:-1]},}}"]
    return _pick(text, [*forms, f"Hmm.</think>\n{plain}\nI hope that helps."])


def _generate(text, messages):
    topic = _topics(text)[-1]
    answer = desk(topic) if desk(topic) in text else "the front office"
    if "final_answer" not in text:
        return f"<think>Is it {topic}?</think>{answer}"
    cited = re.findall(r"\[(\w+-\d+)\]", text)[:2]
    fields = {"reasoning": f"It is about {topic}.", "bullet_ids": cited, "final_answer": answer}
    tagged = json.dumps({**fields, "final_answer": f"{answer}, with <think> tags"})
    return _pick(text, [*[_untidy(text, fields)] * 3, answer, f"```json\n{tagged}\n```"])


def _curate(text, messages):
    topic, ids = (_topics(text) or TOPICS)[0], re.findall(r"\[(\w+-\d+)\]", text)
    if "In one short sentence" in text:
        return f"<think>So.</think>{lesson(topic)} And then some"
    if "You review" in text:
        tags = [{"id": id, "tag": _pick(id, ["helpful", "Harmful"])} for id in ids]
        return _untidy(text, {"reasoning": "Look.", "lesson": lesson(topic), "bullet_tags": tags})
    if "You keep the playbook" in text:
        return _untidy(text, {"withdraw": _pick(text, [[], [2]]), "operations": []})
    operations = [{"type": "ADD", "section": "strategies", "content": lesson(topic)}]
    if ids:
        operations.append({"type": "update", "ids": ids[-1:], "content": f"Mind each {topic}."})
    return _untidy(text, {"reasoning": "New.", "operations": operations})


_HARNESS = """```python
class Hinted(Harness):
    def predict(self, text):
        reply = self.call_llm("{hint} (try {number})\\n" + text)
        return reply.split("</think>")[-1].strip()
```"""


def _propose(text, messages):
    if "Reply with one number" in text or "general advice" in text:
        return _pick(text, ["1", "I would take 2, since it reads the topic first."])
    number = zlib.crc32(text.encode()) % 1000
    source = _HARNESS.format(hint=lesson(TOPICS[(6 + number % 3) % 8]), number=number)
    if "DISCARD" in text:
        return _pick(text, ["<think>DISCARD?</think>\nKEEP", f"Carried over:\n{source}"])
    if len(messages) == 2:
        calls = '{"tool": "read", "path": "train.jsonl"}', '{"tool": "search", "text": "jours"}'
        return '<think>{"tool": "finish"}</think>\n{"tool": "list"}\n' + "\n".join(calls)
    if "Hinted" not in messages[-2]["content"]:
        return f'<think>Try it.</think>\n{{"tool": "try", "args": {{"name": "hint"}}}}\n{source}'
    submit = '```json\n{"tool": "submit", "name": "hint", "hypothesis": "A hint helps.",}\n```'
    return f"<think>Good.</think>\n{submit}\n{source}"


# Runs of the last build of 0.1, which had the lesson search, `eval` and `evolve`.

_AGENT = """\
import json, os, socket, sys
row = json.load(sys.stdin)
turns = [{"role": "system", "content": open("SKILL.md").read()}]
body = json.dumps({"model": "task", "messages": [*turns, {"role": "user", "content": row["input"]}]})
_, _, address, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
with socket.create_connection(address.split(":")) as server:
    server.sendall(f"POST /{path}/chat/completions HTTP/1.0\\r\\nContent-Length: {len(body)}\\r\\n"
        f"Authorization: Bearer {os.environ['OPENAI_API_KEY']}\\r\\n\\r\\n{body}".encode())
    reply = json.loads(server.makefile().read().partition("\\n\\n")[2])
said = reply["choices"][0]["message"]["content"]
print(json.dumps({"score": said == row["answer"], "feedback": f"It goes to {row['answer']}."}))
"""
_TICKETS = [
    {"input": f"Ticket {n}: my {TOPICS[n % 4]} is wrong.", "answer": desk(TOPICS[n % 4])}
    for n in range(24)
]
PROJECT = {
    "tickets.jsonl": "".join(json.dumps(row) + "\n" for row in _TICKETS),
    "SKILL.md": f"Route the ticket.\n{lesson('billing')}\n",
    "agent.py": _AGENT,
    "program.py": "# EVOLVE-BLOCK-START\nx = 1\n# EVOLVE-BLOCK-END\n",
    "evaluator.py": "import runpy\ndef evaluate(p):\n    return {'combined_score': runpy.run_path(p)['x']}",
}
"""The files that the commands below read."""

_PROMPT = "tickets.jsonl --prompt-file SKILL.md --metric contains --model openai/task"
_REFLECTOR = "--reflection-model openai/reflector"
LATER_COMMANDS = {
    "search": f"optimize {_PROMPT} {_REFLECTOR}",
    "eval": f"eval {_PROMPT}",
    "agent": f"evolve SKILL.md --run 'python3 -I -S agent.py' --tasks tickets.jsonl {_REFLECTOR}",
    "program": "evolve program.py --evaluator evaluator.py --model openai/coder --proposers 1 "
    "--run-code-without-sandbox",
}


def later_model(body):
    """Routes a ticket if the prompt names its desk, adds the lessons that it lacks, and codes."""
    text = "\n".join(message["content"] for message in body["messages"])
    if body["model"] == "coder":
        best = max(map(int, re.findall(r"x = (\d+)", text)))
        return 200, completion(f"```\nx = {best + 1}\n```")
    if body["model"] == "task":
        answer = desk(_topics(text)[-1])
        return 200, completion(answer if answer in text else "the front office")
    current = re.search(r"```\n(.*?)\n```", text, re.DOTALL)[1]
    new = [lesson(topic) for topic in dict.fromkeys(_topics(text)) if lesson(topic) not in current]
    return 200, completion("\n".join(["```", current, *new[:1], "```"]))
