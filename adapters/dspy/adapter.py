"""Wraps a DSPy program as a gepa adapter.

DSPy's own adapter opens a thread pool and a progress bar for each call, and scores a provider's
failure as the program's. This one runs each row in the calling thread, with its LMs routed.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import dspy
import pydantic
from dspy.adapters.types.base_type import CUSTOM_TYPE_START_IDENTIFIER, parts_from_text
from dspy.adapters.utils import serialize_for_json
from dspy.teleprompt.gepa.gepa_flex_utils import enumerate_flex_submodules, rebind_flex_code
from dspy.teleprompt.gepa.gepa_utils import DspyAdapter, format_history_for_reflection
from dspy.teleprompt.gepa.instruction_proposal import InstructionProposer
from dspy.utils.exceptions import AdapterParseError
from gepa.core.adapter import EvaluationBatch

from flashevolve._util.diagnostics import describe_error
from flashevolve.adapters.dspy import backend
from flashevolve.adapters.dspy.backend import REFLECTION, Router, Routes
from flashevolve.adapters.gepa import Image
from flashevolve.errors import StageFailed
from flashevolve.values import Json

# Unlike ours, DSPy's logger prints, and its users look there.
logger = logging.getLogger(dspy.GEPA.__module__)


_ENOUGH = 10
_GRACE_SECONDS = 1.0  # for the other rows to start


class Crashes:
    """Lets a row that raises take the failure score, as in DSPy, unless no row can be scored.

    A crash is quicker than a success. So until the first success it waits for the rows under way,
    and no false score is recorded that would outlive the mended code.
    """

    def __init__(self, rows: int) -> None:
        self._enough = min(_ENOUGH, rows)
        self._changed = threading.Condition()
        self._running = self._crashed = 0
        self._has_worked = False
        self._reported: set[str] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._changed:
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def worked(self) -> None:
        self._has_worked = True

    def crashed(self, message: str) -> None:
        """Report a crash, after `running`. It returns if the row may be scored as a failure."""
        with self._changed:
            self._crashed += 1
            self._changed.notify_all()
            self._changed.wait_for(self._is_clear, timeout=_GRACE_SECONDS)
            self._changed.wait_for(lambda: self._has_worked or not self._running)
            if not self._has_worked and self._crashed >= self._enough:
                raise StageFailed(
                    f"no example could be scored. {message}. Mend that, and resume.", fatal=True
                )
            if (kind := message.partition(":")[0]) not in self._reported:
                self._reported.add(kind)
                logger.warning("An example got the failure score. %s", message)

    def _is_clear(self) -> bool:
        return self._has_worked or self._crashed >= self._enough


# Inputs and outputs as plain data, for reflection


_TAG = "__dspy__"


def has_media(program: dspy.Module) -> bool:
    """Say whether a predictor is declared to take audio or files."""
    return any(
        kind.extract_custom_type_from_annotation(field.annotation)
        for predictor in program.predictors()
        for field in predictor.signature.input_fields.values()
        for kind in (dspy.Audio, dspy.File)
    )


def as_json(fields: Mapping[str, Any]) -> Json:
    return {name: serialize_for_json(value) for name, value in fields.items()}


def for_our_reflection(fields: Mapping[str, Any]) -> Any:
    """Convert values to plain data, in which images are objects and other media are only named."""
    return _without_markers(as_json(fields))


def _without_markers(value: Json) -> Any:
    """Replace the base64 text into which DSPy serialises media, at any depth."""
    if isinstance(value, dict):
        return {name: _without_markers(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_markers, value))
    if not isinstance(value, str) or CUSTOM_TYPE_START_IDENTIFIER not in value:
        return value
    parts = list(map(_shown_part, parts_from_text(value)))
    return parts[0] if len(parts) == 1 else parts


def _shown_part(part: Any) -> Any:
    if part.type == "image" and (part.url or part.data):
        return Image(url=part.url, base64_data=part.data, media_type=part.media_type)
    return part.text if part.type == "text" else f"[{part.type}, not shown]"


def for_dspy_proposer(fields: Mapping[str, Any]) -> Json:
    """Encode values for DSPy's own proposer, which renders them itself."""
    return {_name(name, value): _encoded(value) for name, value in fields.items()}


def for_user_proposer(fields: Mapping[str, Any]) -> Json:
    """Encode values as `dspy.GEPA` gives them: as text, but for DSPy's own types."""

    def shown(value: Any) -> Json:
        if isinstance(value, dspy.History):
            return format_history_for_reflection(value)
        return _encoded(value) if isinstance(value, dspy.Type) else str(value)

    return {_name(name, value): shown(value) for name, value in fields.items()}


def _name(name: str, value: Any) -> str:
    return "Context" if isinstance(value, dspy.History) else name


def _encoded(value: Any) -> Json:
    if isinstance(value, list | tuple):
        return [_encoded(each) for each in value]
    if isinstance(value, dict):
        return {str(name): _encoded(each) for name, each in value.items()}
    if isinstance(value, dspy.Type | dspy.History) and not isinstance(value, dspy.Tool):
        fields = value.model_dump(mode="json", round_trip=True, fallback=str)
        return {_TAG: _path(type(value)), "fields": fields}
    return serialize_for_json(value)


def decoded(value: Json) -> Any:
    """Rebuild encoded values. It builds only DSPy types that are loaded, and imports nothing."""
    if isinstance(value, list):
        return [decoded(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {_TAG, "fields"}:
        return {name: decoded(each) for name, each in value.items()}
    kinds = {_path(kind): kind for root in (dspy.Type, dspy.History) for kind in _family(root)}
    try:
        return kinds[value[_TAG]].model_validate(value["fields"])
    except (KeyError, pydantic.ValidationError):
        return value["fields"]


def _family(kind: type[pydantic.BaseModel]) -> Iterator[type[pydantic.BaseModel]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


# The program, and its runs


_KEPT_PROGRAMS = 128


class Student:
    """Builds copies that share the original's LMs, with their history and connections."""

    def __init__(self, program: dspy.Module) -> None:
        flexes = enumerate_flex_submodules(program)
        instructions = {name: p.signature.instructions for name, p in program.named_predictors()}
        self.program, self.code_components = program, set(flexes)
        self.seed = {**instructions, **{name: flex.module_src for name, flex in flexes.items()}}
        self.lms = {
            (path, name): value
            for path, module in program.named_sub_modules()
            for name, value in vars(module).items()
            if isinstance(value, dspy.BaseLM)
        }
        self._template = _with_lms(program.deepcopy(), dict.fromkeys(self.lms))
        self._kept = functools.lru_cache(_KEPT_PROGRAMS)(lambda texts: self.build(dict(texts)))

    @property
    def runs_code(self) -> bool:
        """Say whether each run starts an interpreter, as `Flex` and `RLM` do."""
        modules = self.program.named_sub_modules()
        return any(hasattr(module, "_interpreter_factory") for _, module in modules)

    def build(self, candidate: Mapping[str, str]) -> dspy.Module:
        program = _with_lms(self._template.deepcopy(), self.lms)
        rebind_flex_code(program, dict(candidate))
        for name, predictor in program.named_predictors():
            predictor.signature = predictor.signature.with_instructions(candidate[name])
        return program

    def shared(self, candidate: Mapping[str, str]) -> dspy.Module:
        """Return one copy for all of a candidate's rows, as in `dspy.Evaluate`."""
        return self._kept(tuple(candidate.items()))


def _with_lms(
    program: dspy.Module, lms: Mapping[tuple[str, str], dspy.BaseLM | None]
) -> dspy.Module:
    modules = dict(program.named_sub_modules())
    for (path, name), lm in lms.items():
        setattr(modules[path], name, lm)
    return program


Step: TypeAlias = tuple[dspy.Predict, dict[str, Any], Any]
Evaluated: TypeAlias = EvaluationBatch[dict[str, Any], Json]


@attrs.define
class RowRun:
    """Holds one row's run. `verdict` is the metric's answer, and `error` what was raised."""

    example: dspy.Example
    program: dspy.Module | None = None
    trace: list[Step] = attrs.Factory(list)
    prediction: Any = None
    verdict: Any = None
    error: str = ""
    unparsed: AdapterParseError | None = None


class ProgramAdapter:
    """Runs and scores a program. `options` is the optimiser, for the arguments it was given."""

    def __init__(self, student: Student, routes: Routes, options: dspy.GEPA, rows: int) -> None:
        self._student, self._routes, self._options = student, routes, options
        self._crashes = Crashes(rows)
        self._warn_of_mismatch = options.warn_on_score_mismatch
        self._wants_trace = "program_trace" in inspect.signature(options.metric_fn).parameters
        self.build_program = student.build
        self.propose_new_texts: Callable[..., Any] | None = None
        self._shown = for_our_reflection
        proposer = options.custom_instruction_proposer
        if proposer or student.code_components or has_media(student.program):
            self.propose_new_texts = self._propose
            built_in = isinstance(proposer, InstructionProposer | None)
            self._shown = for_dspy_proposer if built_in else for_user_proposer
        self._proposer = DspyAdapter(
            student.program,
            options.metric_fn,
            feedback_map={},
            reflection_lm=options.reflection_lm,
            custom_instruction_proposer=proposer,
            custom_code_proposer=options.custom_code_proposer,
        )

    def evaluate(
        self, batch: Sequence[dspy.Example], candidate: dict[str, str], capture_traces: bool = False
    ) -> Evaluated:
        runs = [self._run(example, candidate) for example in batch]
        objectives = [dict(_field(run.verdict, "objective_scores") or {}) for run in runs]
        return EvaluationBatch(
            outputs=[_output(run.prediction) for run in runs],
            scores=[self._score(run.verdict) for run in runs],
            trajectories=list(map(_trajectory, runs, range(len(runs)))) if capture_traces else None,
            objective_scores=objectives if any(objectives) else None,
        )

    def _run(self, example: dspy.Example, candidate: dict[str, str]) -> RowRun:
        run = RowRun(example)
        with self._crashes.running(), self._routes.routing() as router:
            if self._attempt(run, "program", router, lambda: self._predict(run, candidate)):
                self._attempt(run, "metric", router, lambda: self._judge(run))
            if run.unparsed or not run.error:
                self._crashes.worked()
                return run
        self._crashes.crashed(run.error)
        return run

    def _attempt(self, run: RowRun, who: str, router: Router, function: Callable[[], None]) -> bool:
        try:
            function()
        except StageFailed:
            raise
        except Exception as error:
            router.raise_outage()
            cause = self._routes.redact(describe_error(error))
            if backend.is_lasting(error):
                raise StageFailed(f"an LM of the {who} failed: {cause}", fatal=True) from None
            # An outage here is of a call that was not routed. The row is run again.
            if backend.is_outage(error) or backend.is_progress_bar_race(error):
                raise ConnectionError(cause) from None
            run.error = f"The {who} raised {cause}"
            if isinstance(error, AdapterParseError) and who == "program":
                run.unparsed = error
        return not run.error

    def _predict(self, run: RowRun, candidate: dict[str, str]) -> None:
        run.program = self._student.shared(candidate)
        with dspy.context(trace=run.trace):
            run.prediction = run.program(**run.example.inputs())

    def _judge(self, run: RowRun) -> None:
        traced = self._wants_trace and self._student.code_components
        more = {"program_trace": run.trace} if traced else {}
        run.verdict = self._options.metric_fn(run.example, run.prediction, None, None, None, **more)

    def _score(self, verdict: Any) -> Any:
        score = verdict["score"] if isinstance(verdict, dspy.Prediction | Mapping) else verdict
        return self._options.failure_score if score is None else score

    def make_reflective_dataset(
        self, candidate: dict[str, str], evaluated: Evaluated, names: list[str]
    ) -> dict[str, list[Json]]:
        runs = [trajectory["run"] for trajectory in evaluated.trajectories or []]
        with self._routes.routing():
            found = {name: [r for run in runs if (r := self._record(run, name))] for name in names}
        return {name: listed for name, listed in found.items() if listed}

    def _record(self, run: RowRun, name: str) -> Json:
        if name in self._student.code_components:
            feedback = run.error or self._feedback(run.verdict)
            return self._shape(run.example.inputs(), run.prediction, feedback)
        if run.program is None:
            return None
        # Each predictor of a built program has a signature class of its own, which copies keep.
        signature = dict(run.program.named_predictors())[name].signature
        if run.unparsed and not self._options.add_format_failure_as_feedback:
            return None
        if run.unparsed and _is_made_from(run.unparsed.signature, signature):
            fields = ", ".join(signature.output_fields)
            feedback = f"The reply could not be parsed. It must give {fields}, in the format asked."
            return self._shape(run.example.inputs(), run.unparsed.lm_response, feedback)
        steps = [step for step in run.trace if step[0].signature is signature]
        if not steps:
            return None
        # Not from a shared generator, whose draws would depend on the order of the threads.
        step = random.Random(f"{self._options.seed}/{name}/{run.example}").choice(steps)
        return self._shape(step[1], step[2], run.error or self._ask_feedback(run, name, step))

    def _ask_feedback(self, run: RowRun, name: str, step: Step) -> str:
        verdict = self._options.metric_fn(run.example, run.prediction, run.trace, name, [step])
        if self._warn_of_mismatch and self._score(verdict) != self._score(run.verdict):
            self._warn_of_mismatch = False
            logger.warning(
                "the metric gave a predictor another score than the program; only its feedback is "
                "used. warn_on_score_mismatch=False hides this"
            )
        return self._feedback(verdict)

    def _feedback(self, verdict: Any) -> str:
        return str(_field(verdict, "feedback") or f"This run scored {self._score(verdict)}.")

    def _shape(self, inputs: Any, outputs: Any, feedback: str) -> Json:
        shown = self._shown(outputs) if isinstance(outputs, dspy.Example) else str(outputs)
        return {"Inputs": self._shown(inputs), "Generated Outputs": shown, "Feedback": feedback}

    def _propose(self, candidate: dict[str, str], dataset: Json, names: list[str]) -> Any:
        with self._routes.routing(REFLECTION):
            return self._proposer.propose_new_texts(candidate, decoded(dataset), names)


def _trajectory(run: RowRun, index: int) -> dict[str, Any]:
    """Return a run under the keys that a user's component selector expects."""
    shared = {name: getattr(run, name) for name in ("example", "prediction", "trace")}
    return {**shared, "example_ind": index, "score": run.verdict, "run": run}


def _is_made_from(used: type[dspy.Signature], own: type[dspy.Signature]) -> bool:
    """Say whether a signature is a predictor's own, to which `Refine` may add an input."""
    same_outputs = used.output_fields.keys() == own.output_fields.keys()
    return bool(same_outputs and used.instructions == own.instructions)


def _field(verdict: Any, name: str) -> Any:
    return verdict.get(name) if isinstance(verdict, dspy.Prediction | Mapping) else None


def _output(prediction: Any) -> Json:
    is_record = isinstance(prediction, dspy.Example)
    return as_json(prediction) if is_record else prediction
