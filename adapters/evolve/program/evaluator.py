"""Scores a program by running the user's evaluator in the sandbox."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import secrets
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypedDict

import attrs

from flashevolve._util.diagnostics import redacted
from flashevolve._util.processes import CommandResult
from flashevolve._util.text import clip, fit
from flashevolve.adapters.sandbox import NoSandbox
from flashevolve.adapters.sandbox.scripts import describe_ending, run_script
from flashevolve.budget import given, positive, whole
from flashevolve.errors import StageFailed
from flashevolve.log.serialization import LOCATION
from flashevolve.values import Json

SCORE = "combined_score"
_GUEST = Path(__file__).with_name("guest.py")
_START_SECONDS = 10
_MAX_FEEDBACK, _MAX_OUTPUT, _MAX_ERROR = 4_000, 1_000, 1_500
_LARGEST = 1e299  # the pool takes nothing larger


class ProgramScore(TypedDict):
    """Holds one evaluation. A program that failed has no `score`, and then `error` says why.

    With a score, an `error` is one that the evaluator reported.
    `undefined` names the metrics that are NaN, and `digest` identifies the evaluator's text.
    """

    score: float | None
    metrics: dict[str, float]
    undefined: list[str]
    feedback: str
    error: str
    digest: str


@attrs.frozen(kw_only=True)
class Evaluator:
    """Runs the evaluator at `path`. Without `thresholds`, its cascade is not used.

    `seconds` bounds each stage. `features` are metrics that stay out of a mean. `arguments` go
    to `evaluate` by name.
    """

    path: Path = attrs.field(metadata=LOCATION)
    suffix: str = ".py"
    thresholds: tuple[float, ...] | None = (0.5, 0.75)
    features: tuple[str, ...] = ()
    artifacts: bool = True
    seconds: float = attrs.field(default=300, validator=[given, positive])
    memory_mb: int = attrs.field(default=4096, validator=[given, whole])
    readable: tuple[Path, ...] = ()
    env: tuple[str, ...] = ()
    isolated: bool = True
    arguments: Mapping[str, Json] = attrs.Factory(dict)

    def run(self, seed: ProgramScore | None, program: str) -> ProgramScore:
        """Evaluate a program. Without `seed` it is the seed, and its failure stops the run."""
        try:
            digest = hashlib.sha256(self.path.read_bytes()).hexdigest()[:16]
        except OSError as cause:
            raise StageFailed(f"cannot read {self.path}: {cause.strerror}", fatal=True) from None
        finished = self._start(program, token := secrets.token_hex(16))
        metrics, artifacts, failure = self._read(finished, token)
        numbers = {name: x for name, x in metrics.items() if isinstance(x, float)}
        undefined = [name for name, x in numbers.items() if math.isnan(x)]
        score, problem = self._score(numbers, undefined, seed)
        complaint = next((x["error"] for x in (metrics, artifacts) if _is_text(x.get("error"))), "")
        # An earlier stage's score could beat programs that finished, and a 0 all negative scores.
        if failure or (complaint and score == 0):
            score = None
        error = redacted(clip(failure or complaint or problem, _MAX_ERROR))
        notes = {k: x for k, x in metrics.items() if k not in numbers} | artifacts
        printed = redacted(finished.stderr)[-_MAX_OUTPUT:].strip()
        if score is None and seed is None:
            raise StageFailed(self._explain_seed(error, printed), fatal=True)
        if printed and (error or score == 0):  # many evaluators only print what went wrong
            notes["printed"] = printed
        lines = [redacted(f"{name}: {note}") for name, note in notes.items() if self.artifacts]
        return ProgramScore(
            score=score,
            metrics={name: x for name, x in numbers.items() if math.isfinite(x)},
            undefined=undefined,
            feedback=clip("\n".join(fit(lines, _MAX_FEEDBACK)), _MAX_FEEDBACK),
            error=error,
            digest=digest,
        )

    def _start(self, program: str, token: str) -> CommandResult:
        request = {"evaluator": str(self.path), "program": program, "suffix": self.suffix}
        limits = {"seconds": self.seconds, "thresholds": self.thresholds, "token": token}
        steps = 2 + len((self.thresholds or ())[:2])  # loading, and each stage
        return run_script(
            _GUEST,
            json.dumps({**request, **limits, "arguments": dict(self.arguments)}).encode(),
            seconds=steps * self.seconds + _START_SECONDS,  # the guest times each step itself
            memory_mb=self.memory_mb,
            readable=[self.path.parent, self.path, *self.readable],
            env=self.env,
            isolated=self.isolated,
        )

    def _read(
        self, finished: CommandResult, token: str
    ) -> tuple[dict[str, Json], dict[str, Json], str]:
        """Return the metrics and artifacts of the stages that ended, and why the next did not."""
        metrics: dict[str, Json] = {}
        artifacts: dict[str, Json] = {}
        stage = ""
        for message in _messages(finished.stdout, token):
            match message:
                case {"stage": str(stage)}:
                    pass
                case {"metrics": dict(more_metrics), "artifacts": dict(more_artifacts)}:
                    metrics, artifacts = metrics | more_metrics, artifacts | more_artifacts
                case {"error": str(error)}:
                    limit = (
                        f" (the limit is {self.memory_mb:,} MB)" if "MemoryError" in error else ""
                    )
                    return metrics, artifacts, f"{stage} raised:\n{error}{limit}"
                case {"done": True}:
                    return metrics, artifacts, ""
        if finished.status is None or (finished.status == 1 and "Timeout (" in finished.stderr):
            return metrics, artifacts, f"{stage} ran for over {self.seconds:g} s, the limit"
        ending = describe_ending(finished.status, self.memory_mb)
        if not finished.stdout:
            cause = finished.stderr.strip().rpartition("\n")[2] or f"it {ending}"
            raise NoSandbox(f"it could not start ({cause})")
        return metrics, artifacts, f"in {stage}, the process {ending}"

    def _score(
        self, numbers: dict[str, float], undefined: list[str], seed: ProgramScore | None
    ) -> tuple[float | None, str]:
        """Return the score, or else why there is none."""
        # A NaN passes every check of the form `if x > limit`, so the score cannot be trusted.
        usual = set(seed["undefined"] if seed else undefined) - {SCORE}
        if unusual := [name for name in undefined if name not in usual]:
            return None, f"its {unusual[0]} is NaN"
        if SCORE in numbers:
            values = [numbers[SCORE]]
        elif seed and SCORE in seed["metrics"]:
            return None, f"the evaluator gave no number as its {SCORE}"
        else:
            skipped = ("error", *self.features, *undefined)
            values = [x for name, x in numbers.items() if name not in skipped]
        if not values:
            return None, f"the evaluator gave no score. Return a dict such as {{'{SCORE}': 0.5}}"
        if not all(abs(x) < _LARGEST for x in values):
            return None, "its score is not finite"
        return statistics.fmean(values), ""

    def _explain_seed(self, error: str, printed: str) -> str:
        lines = [f"the first program gets no score: {clip(error, 1_000)}"]
        if printed:
            lines.append(f"Its output ended with:\n{printed[-500:]}")
        if self.isolated:
            lines.append(
                f"The evaluator runs with no network, and sees only {self.path.parent}, Python and "
                "the system's programs. --allow-read PATH and --allow-env NAME give it more."
            )
        return "\n".join(lines)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _messages(output: str, token: str) -> Iterator[Json]:
    for line in output.split("\n"):
        if line.startswith(token):
            with contextlib.suppress(ValueError, RecursionError):
                yield json.loads(line.removeprefix(token))
