"""Runs the agent's command on a row and reads a score from what it did, as a task for the search.

Each rollout has a copy of the project that holds a candidate's files, and a token for the endpoint.
It runs in the sandbox where there is one, with the network open.
"""

from __future__ import annotations

import functools
import json
import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import attrs

from flashevolve._util.diagnostics import announce_unused, redacted
from flashevolve._util.processes import CommandResult, describe_exit
from flashevolve._util.text import clip, one_line
from flashevolve.adapters.evolve.agent import environment
from flashevolve.adapters.evolve.agent.endpoint import RolloutAccess, Transcript, open_access
from flashevolve.adapters.evolve.agent.files import Style, as_saved, original_in
from flashevolve.adapters.evolve.agent.project import Conditions, Copy, Project, ProjectSnapshot
from flashevolve.adapters.sandbox.bubblewrap import missing_sandbox
from flashevolve.adapters.sandbox.scripts import run_supervised
from flashevolve.budget import given, positive
from flashevolve.context import Context
from flashevolve.errors import CallFailed, ConfigError, StageFailed
from flashevolve.metrics.base import to_unit
from flashevolve.pool import Artifact
from flashevolve.tasks.task import ANY_COMPONENT, PromptTask, Split, Trace, Unscored
from flashevolve.usercode import current_channel, in_process
from flashevolve.values import Json, text_or_json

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
    """Runs `command`, which is a line for the shell or else a list of words.

    `pass_env` names the secrets that it may have. With `sandbox`, it runs in one if one can start.
    """

    command: str | tuple[str, ...]
    project: Project
    seconds: float = attrs.field(validator=[given, positive])
    pass_env: tuple[str, ...] = ()
    sandbox: bool = True

    @property
    def command_line(self) -> str:
        return self.command if isinstance(self.command, str) else shlex.join(self.command)

    @property
    def isolated(self) -> bool:
        return self.sandbox and missing_sandbox(network=True) is None

    def conditions(self, services: Sequence[str], evolving: Collection[str]) -> Conditions:
        return Conditions(
            isolated=self.isolated,
            command=self.command_line,
            evolving=frozenset(evolving),
            passed=self.pass_env,
            replaced=environment.replaced_variables(services),
        )

    def run(
        self, services: Sequence[str], files: Mapping[str, str], row: Json, traced: bool
    ) -> Rollout:
        """Block until the command ends. Call it through `ctx.call`, whose run gets its requests."""
        channel = current_channel.get()
        assert channel is not None, "a rollout is a call of a run"
        transcript = Transcript(files) if traced else None
        try:
            snapshot = self.project.snapshot(self.conditions(services, files))
            hidden = environment.secret_values(snapshot.secrets.values())
            with (
                snapshot.copy_with({name: text.encode() for name, text in files.items()}) as copy,
                open_access(channel, hidden, transcript) as access,
            ):
                folder = self.project.root if self.isolated else copy.project
                done = self._run_in(folder, snapshot, copy, access, services, row)
        except (OSError, ConfigError) as error:  # no fault of the candidate's, so not its score
            raise StageFailed(f"cannot run {self.command_line}: {error}", fatal=True) from error
        waiting, steps = bool(access.pending), transcript.text(_TRANSCRIPT) if transcript else ""
        access.settle(min(self.seconds, _SETTLING_SECONDS))
        originals = {name: snapshot.text_of(name) for name in files}
        if name := original_in(access.openings, originals, files):
            raise StageFailed(
                f"the agent sent its model your own {name}, and not the candidate's, so no change "
                "could have an effect. It must read that file within its working folder, and not "
                "from a built or installed copy, or by an absolute path. Mend that, and resume.",
                fatal=True,
            )

        def tidy(text: str) -> str:
            return access.redacted(text).replace(f"{folder}/", "").replace(str(folder), ".")

        return Rollout(
            status=done.status,
            stdout=tidy(done.stdout),
            stderr=redacted(tidy(done.stderr)),
            calls=access.calls,
            waiting=waiting,
            transcript=tidy(steps),
        )

    def _run_in(
        self,
        folder: Path,
        snapshot: ProjectSnapshot,
        copy: Copy,
        access: RolloutAccess,
        services: Sequence[str],
        row: Json,
    ) -> CommandResult:
        """Run the command in a copy, which it sees at `folder`."""
        root, command = self.project.root, self.command
        words = ("/bin/sh", "-c", command) if isinstance(command, str) else command
        home, temporary, mounts = copy.home, copy.temporary, None
        if self.isolated:
            home, temporary = Path.home() if Path.home().name else Path("/home"), Path("/tmp")
            mounts = snapshot.mounts(copy, home)
        variables = environment.agent_variables(
            access.url, access.token, services, self.pass_env, snapshot.secrets
        )
        variables = environment.pointed_at(variables, root, folder, snapshot.editable)
        return run_supervised(
            [environment.in_copy(word, root, folder) for word in words],
            f"{json.dumps(row)}\n".encode(),
            folder=folder,
            variables={**variables, "HOME": str(home), "TMPDIR": str(temporary)},
            mounts=mounts,
            seconds=self.seconds,
            network=True,
            keep=MAX_OUTPUT,
        )


Scoring = Literal["json", "exit-code", "answer"]

_OUTPUT, _FEEDBACK = 1500, 4000  # characters
_LARGEST = 1e300  # past this, sums of scores would overflow
_NOT_STARTED = (126, 127)  # the shell's statuses for a command that it cannot run or find
_FORM = '{"score": 0.5, "feedback": "..."}'
_IF_SLOW = "If it needs longer, raise --run-seconds in a new run."
_IF_A_TEST = "If the exit code is the score, start again with --score exit-code."
_IF_NOT_JSON = (
    "For a command such as a test suite, start again with --score exit-code. For one that prints "
    "an answer, use --score answer."
)


class _NoScoreLine(ValueError):
    pass


class RolloutVerdict(TypedDict):
    """Holds what is logged of a rollout. It has a `score`, an `answer` to score, or an `error`.

    An error's `hint` says what the user might change, if it came on every row.
    """

    calls: int
    transcript: str
    output: str
    score: NotRequired[float]
    feedback: NotRequired[str]
    answer: NotRequired[str]
    error: NotRequired[str]
    hint: NotRequired[str]


def verdict_on(
    rollout: Rollout, scoring: Scoring, seconds: float, score_range: tuple[float, float] | None
) -> RolloutVerdict:
    """Return the verdict. A range is (worst, best), and puts the score between 0 and 1."""
    status, printed = rollout["status"], rollout["stdout"].removeprefix("\ufeff").strip()
    verdict = RolloutVerdict(calls=rollout["calls"], transcript=rollout["transcript"], output="")

    def failed(why: str, hint: str = "") -> RolloutVerdict:
        error = f"{why}\n{_shown(printed, rollout['stderr'])}".strip()
        return {**verdict, "error": error, "hint": hint}

    if status is None:
        waiting = ", while it waited for a model" if rollout["waiting"] else ""
        return failed(
            f"The command was killed at the time limit of {seconds:g} s{waiting}.", _IF_SLOW
        )
    ending = f"The command {describe_exit(status)}."
    if scoring == "exit-code" and 0 <= status < min(_NOT_STARTED):
        output = _shown(printed, rollout["stderr"], _FEEDBACK)
        return {**verdict, "score": float(status == 0), "feedback": ending, "output": output}
    if status:
        return failed(ending, _IF_A_TEST if status == 1 else "")
    if scoring == "answer":
        if not printed:
            return failed("The command printed no answer.")
        return {**verdict, "answer": printed, "output": _shown(printed, rollout["stderr"])}
    before, _, last = printed.rpartition("\n")
    try:
        score, feedback = _read_score(last, score_range)
    except ValueError as problem:
        return failed(str(problem), _IF_NOT_JSON if isinstance(problem, _NoScoreLine) else "")
    output = _shown(before, rollout["stderr"])
    return {**verdict, "score": score, "feedback": feedback, "output": output}


def _read_score(line: str, score_range: tuple[float, float] | None) -> tuple[float, str]:
    try:
        fields: Json = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or "score" not in fields:
        raise _NoScoreLine(f"The last line of standard output is not JSON of the form {_FORM}.")
    if not isinstance(score := fields["score"], int | float) or not abs(score) <= _LARGEST:
        raise ValueError(f"The score must be a finite number, and is {one_line(repr(score), 60)}.")
    feedback = fields.get("feedback") or f"It scored {score:g}."
    if score_range:
        score = to_unit(score, *score_range)
    elif score < 0:  # a crash, which scores 0, would beat it
        raise ValueError(f"The score is {score:g}. Declare scores below 0 with --score-range.")
    return float(score), clip(text_or_json(feedback), _FEEDBACK)


def _shown(stdout: str, stderr: str, limit: int = _OUTPUT) -> str:
    streams = {"Standard output": stdout.strip(), "Standard error": stderr.strip()}
    room = limit // max(1, sum(map(bool, streams.values())))
    return "\n".join(f"{name}:\n{clip(text, room)}" for name, text in streams.items() if text)


_WHAT_IT_LACKS = (
    "The agent has an empty home, and none of your secrets. In the sandbox it sees only the "
    "project and the tools on PATH. --pass-env NAME and --allow-read PATH give it more."
)
_NO_CALLS = (
    "the agent made no model call through FlashEvolve, so whatever it spends is not counted, "
    "capped or shown to the reflection model. It must take its address from OPENAI_BASE_URL or "
    "ANTHROPIC_BASE_URL, which it is given only for a service whose key or address is set here"
)


@attrs.frozen(kw_only=True)
class AgentTask(PromptTask):
    """Each component is a file, and a row's `stdin` is what the command is given.

    With `scoring="answer"`, what it prints is scored as a model's reply would be.
    """

    runner: Runner
    styles: Mapping[str, Style]
    scoring: Scoring = "json"
    score_range: tuple[float, float] | None = None

    async def run(
        self,
        ctx: Context,
        artifact: Artifact,
        split: Split,
        index: int,
        *,
        traced: bool = False,
        components: Sequence[str] | None = None,
        model: str = "task",
        known: object = None,
    ) -> Trace | Unscored:
        """Run the command on one row, for one metric call. The agent chooses its own models.

        Every rollout is scored, even if a verdict on its reply is `known`.
        """
        row = getattr(self, split)[index]
        # The services are no argument, since a resume or a replay may have other keys.
        services = environment.configured_services()
        function = functools.partial(
            _roll_out, self.runner, self.scoring, self.score_range, services
        )
        files = as_saved(artifact, self.styles)
        try:
            verdict: RolloutVerdict = await ctx.call(
                function, files, row["stdin"], traced, split, metric_call=True
            )
        except CallFailed as failure:
            verdict = RolloutVerdict(calls=0, transcript="", output="", error=str(failure))
        if "answer" in verdict:
            ctx.note_reply(row, verdict["answer"], artifact)
            score, feedback = await self.judge(ctx, split, index, verdict["answer"])
        else:
            score = verdict.get("score", 0.0)
            feedback = verdict.get("error") or verdict["feedback"]
        record = {
            "Input": json.dumps(row["stdin"], ensure_ascii=False),
            "The agent's model calls": verdict["transcript"] or "(none)",
            "Reply": verdict["output"] or "(nothing else was printed)",
            "Feedback": feedback,
        }
        records = {ANY_COMPONENT: [record]}
        if score is None:
            return Unscored(row=index, score=None, records=records)
        trace = Trace(row=index, score=score, records=records, output={"calls": verdict["calls"]})
        return {**trace, "error": verdict["error"]} if "error" in verdict else trace

    def unconfined(self) -> Sequence[str]:
        runner, project = self.runner, self.runner.project
        given = [f"that command, with {each}" for each in (*runner.pass_env, *project.readable)]
        unsafe = "" if runner.isolated else ", with no sandbox"
        return [f"the command `{runner.command_line}`, in copies of {project.root}{unsafe}", *given]

    def fingerprint(self) -> str:
        """Identify the agent's files, so that held-out rows are scored again once it is mended."""
        conditions = self.runner.conditions(environment.configured_services(), self.styles)
        return self.runner.project.snapshot(conditions).digest

    async def review_seed(self, ctx: Context, traces: Sequence[Trace]) -> None:
        """Stop if the command failed on every row. Warn if it failed on some, or made no call."""
        errors = [trace["error"] for trace in traces if "error" in trace]
        if errors:
            causes = Counter(error.partition("\n")[0] for error in errors)
            cause = causes.most_common(1)[0][0]
            example = next(error for error in errors if error.startswith(cause))
            rows = f"{len(errors)} of {len(traces)} validation rows"
            if len(errors) == len(traces):
                said = f"`{self.runner.command_line}` failed on {rows}."
                await ctx.call(in_process(_stop), f"{said} {clip(example, 1500)}\n{_WHAT_IT_LACKS}")
            said = f"with your files as they are, the agent failed on {rows}, which score 0."
            await ctx.call(in_process(announce_unused), f"{said} {clip(example, 600)}")
        elif self.scoring == "exit-code" and not any(trace["score"] for trace in traces):
            record = traces[0]["records"][ANY_COMPONENT][0]
            said = "the command exits with an error on every validation row. Is it set up right?"
            await ctx.call(in_process(announce_unused), f"{said}\n{clip(record['Reply'], 600)}")
        if not any(trace["output"]["calls"] for trace in traces):
            await ctx.call(in_process(announce_unused), _NO_CALLS)


def _roll_out(
    runner: Runner,
    scoring: Scoring,
    score_range: tuple[float, float] | None,
    services: Sequence[str],
    files: Mapping[str, str],
    row: Json,
    traced: bool,
    split: Split,
) -> RolloutVerdict:
    """Run one rollout. A failure is raised with its hint, so that a resume can try it again.

    That of a traced training run is returned, since the reflection model needs its transcript.
    """
    rollout = runner.run(services, files, row, traced)
    verdict = verdict_on(rollout, scoring, runner.seconds, score_range)
    if "error" in verdict and (split == "val" or not traced):
        raise CallFailed(f"{verdict['error']}\n{verdict['hint']}".strip())
    return verdict


def _stop(reason: str) -> None:
    """Fail inside a call, so that a resume makes the stage's failed calls again."""
    raise StageFailed(reason, fatal=True)
