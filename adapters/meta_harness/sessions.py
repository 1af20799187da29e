"""Checks, trains or runs a harness in one sandbox. Each function blocks, and gives plain data.

Rows come as a harness is shown them: with `input`, `answer` and perhaps `variables`.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import attrs

from flashevolve._util.text import clip, one_line
from flashevolve.adapters.meta_harness.sandbox import Prediction, Relayed, RemoteHarness
from flashevolve.adapters.sandbox import GuestFailed
from flashevolve.errors import StageFailed
from flashevolve.metrics.judge import Grade
from flashevolve.rows.variables import variables_in
from flashevolve.values import Json, at_least

# Writes what a harness did on each row, as text for the proposer.


_FIRST_PROMPT, _PROMPT, _TEXT = 40_000, 4_000, 2_000
_WORTH_SHARING = 300


class Tracer:
    """Writes model calls. A long opening that prompts share is written only the first time."""

    def __init__(self) -> None:
        self._first: list[str] = []

    def steps(self, prediction: Prediction) -> str:
        lines = []
        for number, (prompt, reply) in enumerate(prediction.calls):
            lines.append(f"prompt {number + 1}: {self._shortened(number, prompt)}")
            lines.append(f"reply {number + 1}: {clip(reply, _TEXT)}")
        if prediction.metadata not in (None, {}):
            lines.append(f"metadata: {clip(json.dumps(prediction.metadata), _TEXT)}")
        return "".join(f"{line}\n" for line in lines)

    def _shortened(self, number: int, prompt: str) -> str:
        if number == len(self._first):
            self._first.append(prompt)
            return clip(prompt, _FIRST_PROMPT)
        shared = len(os.path.commonprefix([self._first[number], prompt]))  # noqa: RUF071
        if shared < _WORTH_SHARING:
            return clip(prompt, _PROMPT)
        return f"[{shared:,} characters as above]{clip(prompt[shared:], _PROMPT)}"


def row_trace(
    number: int, text: str, steps: str, answer: str, score: float | None, feedback: str
) -> str:
    mark = (
        "no verdict" if score is None else f"{'right' if score >= 1 else 'WRONG'}, score {score:g}"
    )
    return (
        f"== row {number}: {mark}\n"
        f"input: {clip(text, _TEXT)}\n{steps}"
        f"answer: {clip(answer, _TEXT)}\nfeedback: {clip(feedback, _TEXT)}\n"
    )


# Checks, trains or runs a harness in one sandbox. Each function blocks, and gives plain data.


Opener = Callable[..., AbstractContextManager[RemoteHarness]]
"""`open_harness`, with its sandbox and the task's settings given."""

START_AGAIN = "Mend the harness, and start a new run"
_PERFECT = 1.0


@attrs.frozen
class Training:
    """How a harness is trained. Online, it predicts each batch before it learns from it."""

    online: bool = False
    batch_size: int = attrs.field(default=1, validator=at_least(1))
    epochs: int = attrs.field(default=1, validator=at_least(1))


def caught(session: Callable[..., Json], *args: Json) -> Json:
    """Run a session, and return a harness's failure as data. Other faults are raised."""
    try:
        return session(*args)
    except GuestFailed as failure:
        return {"failure": str(failure)}


def as_first(session: Callable[..., Json], *args: Json) -> Json:
    """Run a session of the first harness, without whose scores there is no search."""
    try:
        return session(*args)
    except GuestFailed as failure:
        raise StageFailed(
            f"the first harness failed. {START_AGAIN}: {failure}", fatal=True
        ) from None


def check(opener: Opener, rows: Sequence[Json], passages: Sequence[str], source: str) -> Json:
    """Use every method, against a stand-in model that always gives the first row's answer."""

    def stand_in(prompts: Sequence[str]) -> list[Relayed]:
        return [{"text": rows[0]["answer"]}] * len(prompts)

    step = "loading the file"
    try:
        with opener(source, rows=len(rows) + 2, relay=stand_in) as harness:
            step = "making an instance"
            harness.create()
            step = "predicting before any learning"
            [first] = _checked(harness.predict([rows[0]["input"]]), rows[:1])
            step = "learning"
            missed = _record(rows[0], first.answer, False, "Wrong.", first.metadata)
            harness.learn([missed, *map(_record_of_gold, rows[1:])])
            step = "saving its state"
            state = harness.state()
            step = "restoring its state"
            harness.create(state)
            step = "predicting from its restored state"
            [last] = _checked(harness.predict([rows[-1]["input"]]), rows[-1:])
    except GuestFailed as failure:
        raise GuestFailed(f"while {step}: {failure}") from None
    sent = "\n".join(prompt for prompt, _ in last.calls)
    if lost := [name for name in rows[-1].get("variables", ()) if name not in variables_in(sent)]:
        raise GuestFailed(f"its prompts lost the task's variable {{{lost[0]}}}")
    if any(passage not in sent for passage in passages):
        raise GuestFailed(
            "its prompts lost or changed the text from <!-- keep --> to <!-- /keep -->"
        )
    return {}


def train(
    opener: Opener,
    training: Training,
    score: Callable[[Json, str], Grade],
    examples: Sequence[tuple[Json, Json]],
    source: str,
) -> Json:
    """Train a harness. `examples` has each row as it is shown, and as `score` takes it."""
    size, tracer, traces = training.batch_size, Tracer(), list[str]()

    def attempted(row: Json, original: Json, made: Prediction) -> Json:
        mark, feedback = (0.0, made.failure) if made.failure else score(original, made.answer)
        steps = tracer.steps(made)
        traces.append(row_trace(len(traces), row["input"], steps, made.answer, mark, feedback))
        if mark is None:
            return None
        return _record(row, made.answer, mark >= _PERFECT, feedback, made.metadata)

    with opener(source, rows=len(examples) * training.epochs, at_once=size) as harness:
        harness.create()
        for start in list(range(0, len(examples), size)) * training.epochs:
            rows, originals = zip(*examples[start : start + size], strict=True)
            if training.online:
                predictions = _checked(_predictions(harness, rows), rows)
                if judged := list(filter(None, map(attempted, rows, originals, predictions))):
                    harness.learn(judged)
            else:
                harness.learn([_record_of_gold(row) for row in rows])
        return {"state": harness.state(), "calls": harness.requests, "traces": "".join(traces)}


def predict(
    opener: Opener, rows: Sequence[Json], source: str, state: str, *, lenient: bool, vital: bool
) -> Json:
    """Predict some rows. A bad reply costs only its row, unless all of these `vital` rows fail.

    If `lenient`, so does an error in the harness.
    """
    tracer = Tracer()
    with opener(source, rows=len(rows), at_once=len(rows)) as harness:
        harness.create(state)
        predictions = _predictions(harness, rows)
        if not lenient:
            _checked(predictions, rows)
    if vital and all(each.failure for each in predictions):
        raise GuestFailed(f"no row got a usable reply, since {predictions[0].failure}")
    return {
        "answers": [each.answer for each in predictions],
        "failures": [each.failure for each in predictions],
        "oversize": [place for place, x in enumerate(predictions) if x.failure and x.oversize],
        "steps": [tracer.steps(each) for each in predictions],
        "characters": harness.characters,
        "adjustments": sorted(harness.adjustments),
        "output": harness.output,
    }


def _predictions(harness: RemoteHarness, rows: Sequence[Json]) -> list[Prediction]:
    return harness.predict([x["input"] for x in rows], [x.get("variables", {}) for x in rows])


def _checked(predictions: list[Prediction], rows: Sequence[Json]) -> list[Prediction]:
    """Raise the first error that no bad reply accounts for."""
    for each, row in zip(predictions, rows, strict=True):
        if each.error and not each.fault:
            raise GuestFailed(f"predict({one_line(row['input'], 80)!r}) failed:\n{each.error}")
    return predictions


def _record_of_gold(row: Json) -> Json:
    return _record(row, row["answer"], True, "", None)


def _record(row: Json, prediction: str, correct: bool, feedback: str, metadata: Json) -> Json:
    outcome = {"correct": correct, "feedback": feedback, "metadata": metadata}
    return {"input": row["input"], "prediction": prediction, **row, **outcome}
