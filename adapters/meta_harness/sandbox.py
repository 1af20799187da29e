"""Holds what a harness may use, and starts its process in the sandbox."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import attrs

from flashevolve._util.markup import without_reasoning
from flashevolve._util.text import clip
from flashevolve.adapters.sandbox import Guest, GuestFailed, Process, ProcessLimits
from flashevolve.budget import given, whole
from flashevolve.context import model_request
from flashevolve.errors import RequestRefused
from flashevolve.rows.variables import fill
from flashevolve.tasks.guards import too_long
from flashevolve.usercode import current_channel
from flashevolve.values import Json

GUEST = Path(__file__).with_name("guest") / "child.py"


@attrs.frozen(kw_only=True)
class Limits(ProcessLimits):
    """Bounds one process, which trains a harness or predicts up to 64 rows.

    `seconds` leaves out the time spent waiting for the model. `output_bytes` is what it may print.
    """

    requests_per_row: int = attrs.field(default=16, validator=[given, whole])
    prompt_characters: int = attrs.field(default=200_000, validator=[given, whole])


@attrs.frozen
class Sandbox:
    """Starts a harness's processes. Unless `isolated`, they are plain ones with only the limits."""

    limits: Limits = attrs.Factory(Limits)
    isolated: bool = True

    def unconfined(self) -> list[str]:
        return [] if self.isolated else ["model-written code, with no sandbox"]

    def process(self, rows: int) -> Process:
        return Process(Guest(GUEST, (str(rows),)), self.limits, isolated=self.isolated)


# The harness in its sandbox. Nothing that it says is trusted.


TEMPERATURE = 0
_MAX_ANSWER = 50_000
_MAX_ERROR = 3_000


class Relayed(TypedDict, total=False):
    """The `text` that a harness gets for a prompt, or why it was `refused`.

    `fault` says what is wrong with the reply, and `adjustments` are those of `Reply`.
    """

    text: str
    refused: str
    fault: str
    adjustments: Sequence[str]


Relay = Callable[[Sequence[str]], list[Relayed]]


def ask_task_model(prompts: Sequence[str]) -> list[Relayed]:
    """Send prompts at once. A filtered one gets an empty reply, as if the model had refused."""
    channel = current_channel.get()
    assert channel is not None, "a sandbox runs within ctx.call"
    requests = (model_request("task", each, temperature=TEMPERATURE) for each in prompts)
    replies = []
    for future in [channel.ask(request) for request in requests]:
        try:
            reply = future.result()
        except RequestRefused as error:
            got = Relayed(text="") if error.cause == "filtered" else Relayed(refused=str(error))
            replies.append(got | {"fault": f"the request was refused: {error}"})
            continue
        text = "" if reply.finish == "refusal" else without_reasoning(reply.text)
        replies.append(Relayed(text=text, adjustments=reply.adjustments))
        if reply.finish != "stop" or not text.strip():
            replies[-1]["fault"] = reply.note or f"the reply was {'cut off' if text else 'empty'}"
        elif len(text) > _MAX_ANSWER:
            replies[-1]["fault"] = f"a reply was over {_MAX_ANSWER:,} characters long"
    return replies


@attrs.define
class Prediction:
    """An answer, with each prompt and reply behind it. With an `error`, the answer is empty.

    `fault` says what was wrong with a reply of the model's. The harness is not to blame for that.
    """

    calls: list[tuple[str, str]] = attrs.Factory(list)
    answer: str = ""
    metadata: Json = None
    error: str = ""
    fault: str = ""
    oversize: bool = False

    @property
    def failure(self) -> str:
        """Say why bad replies left the row with no answer, or with one that rests on no reply."""
        answered = self.answer.strip() and any(reply.strip() for _, reply in self.calls)
        return "" if answered else self.fault


class RemoteHarness:
    """A running harness, whose methods raise `GuestFailed`. `characters` sums its prompts."""

    def __init__(
        self, process: Process, limits: Limits, rows: int, relay: Relay, cap: int | None
    ) -> None:
        self.adjustments: set[str] = set()
        self._cap = cap
        self.characters = self.requests = 0
        self._process, self._limits, self._rows, self._relay = process, limits, rows, relay

    @property
    def output(self) -> str:
        return self._process.output

    def load(self, source: str) -> None:
        self._do("load", source)

    def create(self, state: str | None = None) -> None:
        """Make a new instance, and use it from now on."""
        self._do("create", state)

    def learn(self, batch: Sequence[Json]) -> None:
        self._do("learn", batch)

    def state(self) -> str:
        if not isinstance(state := self._do("state", None), str):
            raise _garbled()
        return state

    def predict(
        self, inputs: Sequence[str], variables: Sequence[Mapping[str, str]] = ()
    ) -> list[Prediction]:
        """Predict rows together. Each one's `variables` are filled into its prompts."""

        def finished(row: int, prompt: str) -> str:
            if self._cap and (excess := too_long(prompt.replace(inputs[row], "", 1), self._cap)):
                raise GuestFailed(f"a prompt is too long. Besides the input, {excess}")
            return fill(prompt, variables[row]) if variables and variables[row] else prompt

        outcomes, predictions = self._call_each("predict", inputs, finished)
        for outcome, made in zip(outcomes, predictions, strict=True):
            match outcome:
                case {"value": [str(answer), metadata]} if len(answer) <= _MAX_ANSWER:
                    made.answer, made.metadata = answer, metadata
                case {"value": [str(), _]}:
                    made.error = made.fault = f"an answer was over {_MAX_ANSWER:,} characters long"
                    made.oversize = True
                case _:
                    made.error = self._error(outcome)
        return predictions

    def _do(self, method: str, argument: Json) -> Json:
        [outcome], _ = self._call_each(method, [argument], lambda _, prompt: prompt)
        if not (isinstance(outcome, dict) and "value" in outcome):
            raise GuestFailed(self._error(outcome))
        return outcome["value"]

    def _error(self, outcome: Json) -> str:
        match outcome:
            case {"error": "MemoryError"}:
                return f"MemoryError: it needed over {self._limits.memory_mb} MB, the limit"
            case {"error": str(error)} if error:
                return clip(error, _MAX_ERROR)
        raise _garbled()

    def _call_each(
        self, method: str, arguments: Sequence[Json], finished: Callable[[int, str], str]
    ) -> tuple[list[Json], list[Prediction]]:
        """Call a method once for each argument, and return the outcomes and their model calls."""
        self._process.send({"do": method, "each": arguments})
        made = [Prediction() for _ in arguments]
        asked: list[tuple[int, str]] = []
        while True:
            match self._process.receive():
                case {"ask": str(prompt), "row": int(row)} if 0 <= row < len(made):
                    self._allow(prompt := finished(row, prompt))
                    asked.append((row, prompt))
                case {"wait": _} if asked:
                    replies = self._relay([prompt for _, prompt in asked])
                    for (row, prompt), reply in zip(asked, replies, strict=True):
                        made[row].calls.append((prompt, text := reply.get("text", "")))
                        made[row].fault = reply.get("fault", made[row].fault)
                        made[row].oversize |= len(text) > _MAX_ANSWER
                        self.adjustments.update(reply.get("adjustments", ()))
                    self._process.send(replies)
                    asked = []
                case {"done": list(outcomes)} if len(outcomes) == len(made):
                    return outcomes, made
                case _:
                    raise _garbled()

    def _allow(self, prompt: str) -> None:
        calls, characters = self._limits.requests_per_row, self._limits.prompt_characters
        self.requests += 1
        self.characters += len(prompt)
        if self.requests > calls * self._rows:
            raise GuestFailed(f"it made over {calls:,} model calls a row, the limit")
        if len(prompt) > characters or self.characters > characters * self._rows:
            raise GuestFailed(f"its prompts took over {characters:,} characters a row, the limit")


def _garbled() -> GuestFailed:
    return GuestFailed("it wrote over the sandbox's own messages")


@contextlib.contextmanager
def open_harness(
    sandbox: Sandbox,
    source: str,
    *,
    rows: int,
    at_once: int = 1,
    relay: Relay = ask_task_model,
    max_prompt_tokens: int | None = None,
) -> Iterator[RemoteHarness]:
    """Load a harness that may make the model calls for `rows` rows, `at_once` at a time."""
    with sandbox.process(at_once) as process:
        harness = RemoteHarness(process, sandbox.limits, rows, relay, max_prompt_tokens)
        try:
            harness.load(source)
            yield harness
        except GuestFailed as failure:
            printed = process.output and f"\nIts output ended with:\n{process.output[-500:]}"
            raise GuestFailed(f"{failure}{printed}") from None
