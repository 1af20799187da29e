"""Compare the staleness policies on the default search, with a simulated model and no key.

    python examples/compare_policies.py

Each question has a topic, and is more often answered right if the prompt has that topic's rule.
A reflection writes the rules for two of the failures that it is shown. Answers are long, so a trial
costs more than several reflections, and the search runs those side by side.
"""

from __future__ import annotations

import random
import re
from collections.abc import Mapping

import flashevolve as fe
from flashevolve.adapters.gepa import prepare
from flashevolve.testing import compare_policies

TOPICS, WITHOUT_RULE, WITH_RULE = 24, 0.3, 0.9
SEED = "Answer the question."
SHARES = [1 / (topic + 8) for topic in range(TOPICS)]  # some topics are commoner than others
RULE = re.compile(r"- Remember fact(\d+)\.")


def true_quality(artifact: Mapping[str, str]) -> float:
    """Return a prompt's exact chance of a right answer, which no run can see."""
    known = sum(SHARES[int(topic)] for topic in set(RULE.findall(artifact["prompt"])))
    return WITHOUT_RULE + (WITH_RULE - WITHOUT_RULE) * known / sum(SHARES)


def job_for(seed: int) -> fe.Job:
    rng = random.Random(seed)

    def rows(count: int) -> list[dict[str, object]]:
        topics = rng.choices(range(TOPICS), SHARES, k=count)
        return [{"input": f"{rng.random()} {x}", "answer": f"fact{x}."} for x in topics]

    def answer(messages: list[dict[str, str]]) -> fe.Reply:
        difficulty, topic = messages[-1]["content"].split()
        chance = WITH_RULE if topic in RULE.findall(messages[0]["content"]) else WITHOUT_RULE
        text = f"fact{topic}." if float(difficulty) < chance else "No idea."
        return fe.Reply(text, prompt_tokens=200, completion_tokens=rng.randint(500, 2500))

    def reflect(request: str) -> fe.Reply:
        prompt, evidence = request[request.index(SEED) :].split("\n```", 1)
        known = RULE.findall(prompt)
        topics = [x for x in dict.fromkeys(RULE.findall(evidence)) if x not in known]
        if not topics:  # it is a reflection on failures, and not a merge of edits
            failed = set(re.findall(r"fact(\d+)", evidence.split("## Success")[0])) - set(known)
            topics = rng.sample(sorted(failed), min(2, len(failed)))
        lines = ["```", prompt, *(f"- Remember fact{x}." for x in topics), "```"]
        return fe.Reply("\n".join(lines), prompt_tokens=2000, completion_tokens=500)

    return prepare(
        {"prompt": SEED},
        rows(60),
        rows(40),
        task_lm=answer,
        reflection_lm=reflect,
        max_metric_calls=400,
    )


if __name__ == "__main__":
    policies = ["reflective", "full", "guarded(max_gap=0)", "sync"]
    print(compare_policies(job_for, policies, quality=true_quality))
