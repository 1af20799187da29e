"""Runs the agent's command on one row, in a copy of the project that holds a candidate's files."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import attrs

from flashevolve._util.diagnostics import redacted
from flashevolve._util.processes import Finished, describe_exit, run_command
from flashevolve._util.text import clip, one_line
from flashevolve.adapters.evolve.agent import forwarding
from flashevolve.adapters.evolve.agent.endpoint import Access, open_access
from flashevolve.adapters.evolve.agent.project import Project
from flashevolve.adapters.evolve.agent.transcript import Transcript
from flashevolve.budget import given, positive
from flashevolve.errors import ConfigError, StageFailed
from flashevolve.metrics.base import to_unit
from flashevolve.usercode.handle import current_channel
from flashevolve.values import Json

# Runs the agent's command on one row, in a copy of the project that holds a candidate's files.


MAX_OUTPUT = 1 << 18

_TRANSCRIPT = 12_000  # characters
_SETTLING_SECONDS = 75  # by then the gate has told an outage, which must not cost the row


class Rollout(TypedDict):
    """Holds what a command did. `status` is None if it was killed at the time limit."""

    status: int | None
    stdout: str
    stderr: str
    calls: int
    waiting: bool
    transcript: str


@attrs.frozen(kw_only=True)
class Runner:
    """Runs `command`, which is a line for the shell or else a list of words."""

    command: str | tuple[str, ...]
    project: Project
    seconds: float = attrs.field(validator=[given, positive])
    pass_env: tuple[str, ...] = ()

    @property
    def command_line(self) -> str:
        return self.command if isinstance(self.command, str) else shlex.join(self.command)

    def run(
        self, services: Sequence[str], files: Mapping[str, str], row: Json, traced: bool
    ) -> Rollout:
        """Block until the command ends. Call it through `ctx.call`, whose run gets its requests."""
        channel, hidden = current_channel.get(), forwarding.secret_values()
        assert channel is not None, "a rollout is a call of a run"
        transcript = Transcript(files) if traced else None
        contents = {name: text.encode() for name, text in files.items()}
        withheld = forwarding.withheld_variables(services, self.pass_env)
        try:
            with (
                self.project.copy_with(contents, withheld) as copy,
                open_access(channel, hidden, transcript) as access,
            ):
                done = self._run_in(copy, access, services, row)
        except (OSError, ConfigError) as error:  # no fault of the candidate's, so not its score
            raise StageFailed(f"cannot run {self.command_line}: {error}", fatal=True) from error
        waiting, steps = bool(access.pending), transcript.text(_TRANSCRIPT) if transcript else ""
        access.settle(min(self.seconds, _SETTLING_SECONDS))

        def tidy(text: str) -> str:
            for secret in (access.token, *hidden):
                text = text.replace(secret, "[redacted]")
            return text.replace(f"{copy}/", "").replace(str(copy), ".")

        return Rollout(
            status=done.status,
            stdout=tidy(done.stdout),
            stderr=redacted(tidy(done.stderr)),
            calls=access.calls,
            waiting=waiting,
            transcript=tidy(steps),
        )

    def _run_in(self, copy: Path, access: Access, services: Sequence[str], row: Json) -> Finished:
        root, command = self.project.root, self.command
        words = ("/bin/sh", "-c", command) if isinstance(command, str) else command
        variables = forwarding.agent_environment(access.url, access.token, services, self.pass_env)
        return run_command(
            [forwarding.in_copy(word, root, copy) for word in words],
            input=f"{json.dumps(row)}\n".encode(),
            seconds=self.seconds,
            cancelled=access.channel.closed,
            keep=MAX_OUTPUT,
            cwd=copy,
            env=forwarding.pointed_at(variables, root, copy),
        )


# Reads a score, an answer or the cause of a failure from what an agent's command did.


Scoring = Literal["json", "exit-code", "answer"]

_OUTPUT, _FEEDBACK = 1500, 4000  # characters
_LARGEST = 1e300  # past this, sums of scores would overflow
_NOT_STARTED = (126, 127)  # the shell's statuses for a command that it cannot run or find
_FORM = '{"score": 0.5, "feedback": "..."}'


class Verdict(TypedDict):
    """Holds what is logged of a rollout. It has a `score`, an `answer` to score, or an `error`."""

    calls: int
    transcript: str
    output: str
    score: NotRequired[float]
    feedback: NotRequired[str]
    answer: NotRequired[str]
    error: NotRequired[str]


def verdict_on(
    rollout: Rollout, scoring: Scoring, seconds: float, score_range: tuple[float, float] | None
) -> Verdict:
    """Return the verdict. A range is (worst, best), and puts the score between 0 and 1."""
    status, printed = rollout["status"], rollout["stdout"].removeprefix("\ufeff").strip()
    verdict = Verdict(calls=rollout["calls"], transcript=rollout["transcript"], output="")

    def failed(why: str) -> Verdict:
        return {**verdict, "error": f"{why}\n{_shown(printed, rollout['stderr'])}".strip()}

    if status is None:
        waiting = ", while it waited for a model" if rollout["waiting"] else ""
        return failed(f"The command was killed at the time limit of {seconds:g} s{waiting}.")
    ending = f"The command {describe_exit(status)}."
    if scoring == "exit-code" and 0 <= status < min(_NOT_STARTED):
        output = _shown(printed, rollout["stderr"], _FEEDBACK)
        return {**verdict, "score": float(status == 0), "feedback": ending, "output": output}
    if status:
        return failed(ending)
    if scoring == "answer":
        if not printed:
            return failed("The command printed no answer.")
        return {**verdict, "answer": printed, "output": _shown(printed, rollout["stderr"])}
    before, _, last = printed.rpartition("\n")
    try:
        score, feedback = _read_score(last, score_range)
    except ValueError as problem:
        return failed(str(problem))
    output = _shown(before, rollout["stderr"])
    return {**verdict, "score": score, "feedback": feedback, "output": output}


def _read_score(line: str, score_range: tuple[float, float] | None) -> tuple[float, str]:
    try:
        fields: Json = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or "score" not in fields:
        raise ValueError(f"The last line of standard output is not JSON of the form {_FORM}.")
    if not isinstance(score := fields["score"], int | float) or not abs(score) <= _LARGEST:
        raise ValueError(f"The score must be a finite number, and is {one_line(repr(score), 60)}.")
    feedback = fields.get("feedback") or f"It scored {score:g}."
    text = feedback if isinstance(feedback, str) else json.dumps(feedback, ensure_ascii=False)
    if score_range:
        score = to_unit(score, *score_range)
    elif score < 0:  # a crash, which scores 0, would beat it
        raise ValueError(f"The score is {score:g}. Declare scores below 0 with --score-range.")
    return float(score), clip(text, _FEEDBACK)


def _shown(stdout: str, stderr: str, limit: int = _OUTPUT) -> str:
    streams = {"Standard output": stdout.strip(), "Standard error": stderr.strip()}
    room = limit // max(1, sum(map(bool, streams.values())))
    return "\n".join(f"{name}:\n{clip(text, room)}" for name, text in streams.items() if text)
