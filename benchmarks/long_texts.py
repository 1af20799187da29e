"""How long the event loop is held with a prompt of 2,000 lines, or with rows of 50 kB.

    python benchmarks/long_texts.py [default] [paper] [ace] [--inputs prose rows]

A service runs many jobs on one loop, so one job's long step delays all the others. Each run has a
fresh process, a real log file and a virtual clock. Times are the loop thread's CPU time, as in
scale_stalls.py. Reflections take turns to answer with 30 replacements, with the whole prompt and
two new lines, and with the whole prompt and one line in ten reworded. The `table` prompt is a list
of worked examples, so half of its lines are one of a few that repeat. The `template` and
`jinja` prompts end with a variable that each row fills in.
"""

from __future__ import annotations

import argparse
import itertools
import random
import tempfile
import zlib
from pathlib import Path

import scale_jobs
import scale_stalls

import flashevolve as fe
from flashevolve.adapters import ace, gepa

LINES, ROW_CHARACTERS, ROWS, METRIC_CALLS = 2000, 50_000, 60, 700
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
WORDS = ["".join(random.Random(n).choices(SYLLABLES, k=1 + n % 4)) for n in range(8000)]
INPUTS = ["prose", "table", "template", "jinja", "rows"]
VARIABLES = {"template": "{product}", "jinja": "{{ product | upper }}"}
FIRST_LINE, LESSON = "Answer the question.", "- Lesson "


def sentence(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=13)).capitalize() + "."


def rows(split: str, characters: int) -> list[dict[str, object]]:
    rng = random.Random(split)
    texts = (" ".join(sentence(rng) for _ in range(characters // 80)) for _ in range(ROWS))
    return [{"input": text, "answer": "right"} for text in texts]


class Writer(scale_jobs.Scripted):
    """Gets more rows right for each lesson in the prompt, and adds two in a reflection."""

    def __init__(self, reworded: int) -> None:
        super().__init__()
        self.turns, self.reworded = itertools.count(), slice(1, None, reworded)

    def reply_to(self, request: fe.Request) -> fe.Reply:
        prompt, *question = (message["content"] for message in request.messages)
        if not question:
            return fe.Reply(self._reflect(prompt), prompt_tokens=500, completion_tokens=50)
        is_right = zlib.crc32(question[0][-40:].encode()) % 100 < 30 + 4 * prompt.count(LESSON)
        return fe.Reply("right" if is_right else "no", prompt_tokens=500, completion_tokens=100)

    def _reflect(self, request: str) -> str:
        lessons = [LESSON + sentence(self.rng) for _ in range(2)]
        if "`add`" in request:
            return "\n".join(["```add", *lessons, "```"])
        turn = next(self.turns) % 3
        if "<<<<<<< SEARCH" in request and not turn:
            form = "EDIT: a lesson\n<<<<<<< SEARCH\n{0}\n=======\n{0}\n{1}\n>>>>>>> REPLACE"
            lessons += [f"- Note: {sentence(self.rng)}" for _ in range(28)]
            return "\n".join(form.format(FIRST_LINE, lesson) for lesson in lessons)
        start = request.index(FIRST_LINE)
        lines = request[start : request.index("\n```", start)].split("\n")
        if turn == 2:
            word = self.rng.choice(WORDS)
            lines[self.reworded] = [
                f"{line.rpartition(' ')[0]} {word}." for line in lines[self.reworded]
            ]
        return "\n".join(["```", *lines, *lessons, "```"])


def job_of(algorithm: str, long: str, run_dir: Path, reworded: int = 10) -> fe.Job:
    rng, size = random.Random(0), ROW_CHARACTERS if long == "rows" else 200
    lines = [sentence(rng) for _ in range(5 if long == "rows" else LINES)]
    if long == "table":
        lines[::2] = [f"Label: {rng.choice(WORDS[:3])}" for _ in lines[::2]]
    train, val = rows("train", size), rows("val", size)
    if long in VARIABLES:
        lines.append(f"The product is {VARIABLES[long]}.")
        train, val = (
            [{**x, "variables": {"product": "tea"}} for x in each] for each in (train, val)
        )
    if algorithm == "ace":
        bullets = (f"[misc-{n:05}] helpful=0 harmful=0 :: {x}" for n, x in enumerate(lines, 1))
        playbook = ace.Playbook.parse("\n".join(["## OTHERS", *bullets]))
        learner = scale_stalls.Learner()
        return ace.prepare(train, val, task_lm=learner, playbook=playbook, run_dir=run_dir)
    return gepa.prepare(
        {"prompt": "\n".join([FIRST_LINE, *lines])},
        train,
        val,
        task_lm=Writer(reworded),
        search="paper" if algorithm == "paper" else "lessons",
        max_metric_calls=METRIC_CALLS,
        run_dir=run_dir,
    )


def measure(algorithm: str, long: str, reworded: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        watch = scale_stalls.Stopwatch()
        result = scale_jobs.run(job_of(algorithm, long, Path(folder, "run"), reworded), watch)
    return (
        f"{algorithm:9}  {long:6}  {result.proposals:9}  {len(result.pool.members):7}  "
        f"{1e3 * watch.step:7.0f}  {1e3 * watch.turn:7.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("algorithms", nargs="*", default=["default", "paper", "ace"])
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--reworded", type=int, default=10, metavar="N", help="one line in N")
    options = parser.parse_args()
    print("algorithm  long    proposals  members  step ms  turn ms")
    for case in itertools.product(options.algorithms, options.inputs):
        if case[0] == "ace" and case[1] in VARIABLES:  # a playbook has none
            continue
        print(scale_jobs.in_a_fresh_process(measure, *case, options.reworded), flush=True)


if __name__ == "__main__":
    main()
