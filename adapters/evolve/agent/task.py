"""Runs an agent with a candidate's files on a row, as a task for the search."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import stat
from collections import Counter
from collections.abc import Mapping, Sequence

import attrs

from flashevolve._util.diagnostics import announce_unused
from flashevolve._util.text import clip
from flashevolve.adapters.evolve.agent.files import Style, as_saved
from flashevolve.adapters.evolve.agent.forwarding import configured_services
from flashevolve.adapters.evolve.agent.project import listing
from flashevolve.adapters.evolve.agent.runner import Runner, Scoring, Verdict, verdict_on
from flashevolve.context import Context
from flashevolve.errors import CallFailed, StageFailed
from flashevolve.pool import Artifact
from flashevolve.tasks.task import ANY_COMPONENT, PromptTask, Split, Trace, Unscored
from flashevolve.usercode.executor import in_process
from flashevolve.values import Json

_HINTS = {
    "is not JSON of the form": (
        "For a command such as a test suite, start again with --score exit-code. For one that "
        "prints an answer, use --score answer."
    ),
    "exited with status 1.": "If the exit code is the score, start again with --score exit-code.",
    "killed at the time limit": "If it needs longer, raise --run-seconds in a new run.",
}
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
    ) -> Trace | Unscored:
        """Run the command on one row, for one metric call. The agent chooses its own models."""
        row = getattr(self, split)[index]
        # The services are no argument, since a resume or a replay may have other keys.
        function = functools.partial(
            _roll_out, self.runner, self.scoring, self.score_range, configured_services()
        )
        files = as_saved(artifact, self.styles)
        try:
            verdict: Verdict = await ctx.call(
                function, files, row["stdin"], traced, metric_call=True
            )
        except CallFailed as failure:
            verdict = Verdict(calls=0, transcript="", output="", error=str(failure))
        if "answer" in verdict:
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

    def fingerprint(self) -> str:
        """Hash the project, less the files that evolve, so that a mended agent is scored again."""
        project, digest = self.runner.project, hashlib.blake2b()
        for name, status in sorted(listing(project.root, project.leave_out).items()):
            if stat.S_ISREG(status.st_mode) and name not in self.styles:
                with (project.root / name).open("rb") as file:
                    digest.update(os.fsencode(name) + hashlib.file_digest(file, "blake2b").digest())
        return digest.hexdigest()

    async def review_seed(self, ctx: Context, traces: Sequence[Trace]) -> None:
        """Stop if the command failed on every row. Warn if it failed on some, or made no call."""
        errors = [trace["error"] for trace in traces if "error" in trace]
        if errors:
            causes = Counter(error.partition("\n")[0] for error in errors)
            cause = causes.most_common(1)[0][0]
            example = next(error for error in errors if error.startswith(cause))
            rows = f"{len(errors)} of {len(traces)} validation rows"
            if len(errors) == len(traces):
                hint = "".join(text for sign, text in _HINTS.items() if sign in cause)
                said = f"`{self.runner.command_line}` failed on {rows}."
                await ctx.call(in_process(_stop), f"{said} {clip(example, 1500)}\n{hint}".strip())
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
) -> Verdict:
    """Run one rollout. Without a trace a failure is raised, so that a resume can try it again."""
    rollout = runner.run(services, files, row, traced)
    verdict = verdict_on(rollout, scoring, runner.seconds, score_range)
    if "error" in verdict and not traced:
        raise CallFailed(verdict["error"])
    return verdict


def _stop(reason: str) -> None:
    """Fail inside a call, so that a resume makes the stage's failed calls again."""
    raise StageFailed(reason, fatal=True)
