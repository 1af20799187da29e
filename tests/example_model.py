"""A scripted model for the rows in `examples/`, as a handler for `loopback.serve`.

As the task model it answers well once its prompt holds the one lesson that it ever teaches, or
an example of a review.
"""

import csv
import json
import re
from pathlib import Path

from loopback import completion

EXAMPLES = Path(__file__).parents[1] / "examples"
LESSON = "Check the details twice."


def right_answers():
    def lines(name):
        return (EXAMPLES / name).read_text("utf-8").splitlines()

    for row in map(json.loads, lines("extraction/expenses.jsonl")):
        yield row["input"], json.dumps(row["answer"])
    for row in map(json.loads, lines("chat/chats.jsonl")):
        yield row["messages"][-2]["content"], row["messages"][-1]["content"]
    for row in csv.DictReader(lines("choice/questions.csv")):
        yield row["Question"], f"The answer is {row['Answer']}."
    yield from csv.reader(lines("ci/cases.csv"))
    for name in ("reviews.csv", "more-reviews.csv"):
        yield from ((row["review"], row["sentiment"]) for row in csv.DictReader(lines(name)))


ANSWERS = sorted(right_answers(), key=lambda pair: -len(pair[0]))


def answer(body):
    first, last = body["messages"][0], body["messages"][-1]["content"]
    if body["model"] == "gpt-6.1-terra":
        verdict = {"explanation": "Greet them.", "score": 5 if "Gladly!" in last else 2}
        return 200, completion(json.dumps(verdict))
    if "```" in last:
        current = re.search(r"^(`{3,})\w*\n(.*?)\n\1$", last, re.S | re.M)[2]
        return 200, completion(f"````\n{current.removesuffix(LESSON).strip()}\n\n{LESSON}\n````")
    has_example = any(each["content"] in ("positive", "negative") for each in body["messages"])
    is_able = has_example or body["model"] == "gpt-6.2-sol"
    if not is_able and LESSON not in first["content"] and "urgent:" not in first["content"]:
        return 200, completion("I do not know.")
    return 200, completion(next((right for asked, right in ANSWERS if asked in last), "Gladly!"))
