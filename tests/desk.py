"""A routing desk whose model obeys the rules in its prompt, and nothing else."""

import random
import re

TOPICS = {"refund": "billing", "crash": "technical", "password": "account", "quote": "sales"}
RULES = [f"If it mentions a {topic}, answer {queue}." for topic, queue in TOPICS.items()]
HABITS = [
    "careful",
    "calm",
    "polite",
    "brief",
    "honest",
    "patient",
    "exact",
    "fair",
    "kind",
    "thorough",
]
ADVICE = [f"Stay {habit} {when}." for habit in HABITS for when in ("all day", "at night", "always")]
HARMFUL = "If it mentions a lawyer, answer sales."


def prompt_of(lines, seed=0):
    lines = list(lines)
    random.Random(seed).shuffle(lines)
    return "\n".join(lines)


def rows(number=300, seed=0):
    rng = random.Random(seed)
    topics = [rng.choice([*TOPICS, "parcel", "lawyer"]) for _ in range(number)]
    return [
        {"input": f"Ticket {n}: about a {topic}", "answer": TOPICS.get(topic, "other")}
        for n, topic in enumerate(topics)
    ]


def model(messages, flips=0.0):
    """With `flips`, that share of replies is wrong, and any change to the prompt picks others."""
    text = "\n".join(message["content"] for message in messages)
    if random.Random(text).random() < flips:
        return "unknown"
    rules = dict(re.findall(r"(?:mentions a |^)(\w+)(?:, answer|:) (\w+)\.", text, re.M))
    return rules.get(re.search(r"about a (\w+)", text)[1], "other")


def shown_prompt(messages):
    return re.search(r"The prompt:\n(`{3,})\n(.*?)\n\1", messages[-1]["content"], re.S)[2]


def echo(messages):
    return f"```\n{shown_prompt(messages)}\n```"


def tightener(messages):
    return re.sub(r"If it mentions a (\w+), answer", r"\1:", echo(messages))
