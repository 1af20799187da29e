"""A task for the default search: a row is right when the prompt has its topic's rule."""

import random
import re

from flashevolve import events as ev
from flashevolve.adapters.gepa import prepare
from flashevolve.testing import simulate

SEED = "Answer the question."
RULES = [
    "Count the apples before weighing anything (rule-0).",
    "Name every unit that a figure has (rule-1).",
    "Round prices downwards to whole cents (rule-2).",
    "Cite whichever statute governs tenancy (rule-3).",
    "Convert dates into ISO order first (rule-4).",
    "Check signs when subtracting debts (rule-5).",
]
_SYLLABLES = [c + v for c in "bdfgklmnprst" for v in "aeiou"]


def nonsense(key, words=10):
    rng = random.Random(key)
    return " ".join("".join(rng.choices(_SYLLABLES, k=3)) for _ in range(words))


def rows(split, count):
    return [
        {
            "input": f"{nonsense(f'{split}{n}')} {split}-{n} topic {n % len(RULES)}",
            "answer": "right",
            "additional_context": {"advice": f"hint-{n % len(RULES)}"},
        }
        for n in range(count)
    ]


def solver(messages):
    topic = messages[-1]["content"].rpartition(" ")[2]
    return "right" if f"rule-{topic}" in messages[0]["content"] else "wrong"


def shown_prompt(request):
    return re.search(r"prompt:\n(`{3,})\n(.*?)\n\1\n", request, re.S)[2]


def hinted(request, most=2):
    topics = dict.fromkeys(map(int, re.findall(r"hint-(\d+)", request)))
    return [RULES[n] for n in topics if f"rule-{n}" not in shown_prompt(request)][:most]


def fenced(*lines):
    return "\n".join(["````", *lines, "````"])


def reflector(request):
    return fenced(shown_prompt(request), *hinted(request))


CALL = {
    "seed_candidate": {"prompt": SEED},
    "trainset": rows("train", 24),
    "valset": rows("val", 24),
    "task_lm": solver,
    "reflection_lm": reflector,
    "max_metric_calls": 400,
}


def searched(schedule=0, **arguments):
    return simulate(prepare(**CALL | arguments), seed=schedule)


def requests(simulation):
    return [r.messages[0]["content"] for role, r in simulation.requests if role == "reflection"]


def prompts_run(simulation):
    return {r.messages[0]["content"] for role, r in simulation.requests if role == "task"}


def reasons(simulation):
    return [event.reason for event in simulation.events if isinstance(event, ev.Dropped)]
