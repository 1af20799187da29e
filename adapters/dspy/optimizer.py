"""Defines `GEPA`, with DSPy's constructor and a `compile` that runs here."""

from __future__ import annotations

import functools
import sys
from typing import Any

import dspy
from dspy.dsp.utils.settings import DEFAULT_CONFIG
from dspy.teleprompt.gepa.gepa import AUTO_RUN_SETTINGS, DspyGEPAResult

from flashevolve.adapters.dspy.adapter import ProgramAdapter, Student, logger
from flashevolve.adapters.dspy.backend import Routes
from flashevolve.adapters.gepa import optimize
from flashevolve.adapters.gepa.arguments import arguments
from flashevolve.adapters.gepa.plan import choose_search
from flashevolve.errors import ConfigError

_THREADS = 512
_BUDGETS = ("auto", "max_full_evals", "max_metric_calls")
_OUR_BUDGETS = ("max_minutes", "max_tokens", "stop_callbacks")
_SET_BY_COMPILE = ("seed_candidate", "trainset", "valset", "adapter", "models", "reflection_lm")
_INAPPLICABLE = {
    "max_cost": "the program may call LMs whose price is not known beforehand; use max_tokens",
    "executor": "DSPy's LMs and settings live in this process",
    **dict.fromkeys(_SET_BY_COMPILE, "compile sets it"),
}


class GEPA(dspy.GEPA):
    """Stands in for `dspy.GEPA`, and takes the same arguments.

    `gepa_kwargs` may hold any other argument of `flashevolve.adapters.gepa.optimize`, such as
    `staleness` or `max_minutes`. docs/reference/gepa.md lists the defaults that differ.
    """

    def __init__(self, metric: Any, **given: Any) -> None:
        more = given.get("gepa_kwargs") or {}
        for name in more.keys() & _INAPPLICABLE.keys():
            raise ConfigError(f"gepa_kwargs cannot hold {name}: {_INAPPLICABLE[name]}")
        self._given = set(given)
        given.setdefault("add_format_failure_as_feedback", True)
        uncounted = all(given.get(name) is None for name in _BUDGETS)
        if uncounted and any(more.get(name) for name in _OUR_BUDGETS):
            super().__init__(metric, **{**given, "max_metric_calls": 0})
            self.max_metric_calls = None
        else:
            super().__init__(metric, **given)
        if not isinstance(self.reflection_lm, dspy.BaseLM | None):
            raise ConfigError(
                "reflection_lm must be a DSPy LM, as in dspy.LM('openai/gpt-6.2-sol'), got a "
                f"{type(self.reflection_lm).__name__}"
            )

    functools.update_wrapper(__init__, dspy.GEPA.__init__, assigned=())  # for its signature

    def compile(
        self,
        student: dspy.Module,
        *,
        trainset: list[dspy.Example],
        teacher: dspy.Module | None = None,
        valset: list[dspy.Example] | None = None,
    ) -> dspy.Module:
        """Return a copy of `student` with the best instructions. The same `log_dir` resumes.

        Raises `RunFailed` if an error stops the run.
        """
        if teacher is not None:
            raise ConfigError("GEPA learns from the metric's feedback, and takes no teacher")
        train, val = _examples("trainset", trainset), _examples("valset", valset or trainset)
        copies = _student(student)
        routes = Routes(filter(None, [dspy.settings.lm, *copies.lms.values()]), self.reflection_lm)
        adapter = ProgramAdapter(copies, routes, self, len(val))
        if self.auto is not None:
            candidates = AUTO_RUN_SETTINGS[self.auto]["n"]
            self.max_metric_calls = self.auto_budget(len(copies.seed), candidates, len(val))
        elif self.max_full_evals is not None:
            self.max_metric_calls = self.max_full_evals * (len(train) + (len(val) if valset else 0))
        task, settings = (copies.seed, train, val, adapter), self._arguments(copies)
        if choose_search(arguments(*task, **settings)) == "paper":
            settings = {"use_merge": self.use_merge, **settings}  # DSPy's default is to merge
        result = optimize(*task, models=routes.models, **settings)
        for lesson in result.lessons:
            logger.info("Kept for %(component)s: %(text)r", lesson)
        if result.run.detail:
            logger.info("Stopped: %s", result.run.detail)
        program = copies.build(result.best_candidate)
        if self.track_stats:
            program.detailed_results = _details(result, adapter)
        return program

    def _arguments(self, student: Student) -> dict[str, Any]:
        """Return the arguments of `optimize`. Those that the user left out take our defaults."""
        tuned = ("reflection_minibatch_size", "candidate_selection_strategy", "use_merge")
        same = (
            *(name for name in tuned if name in self._given),
            "skip_perfect_score",
            "perfect_score",
            "max_merge_invocations",
            "max_metric_calls",
            "use_wandb",
            "wandb_api_key",
            "wandb_init_kwargs",
            "use_mlflow",
            "track_best_outputs",
            "seed",
        )
        return {
            **{name: value for name in same if (value := getattr(self, name)) is not None},
            "module_selector": self.component_selector,
            "run_dir": self.log_dir,
            "max_threads": self.num_threads or _default_threads(student),
            "display_progress_bar": sys.stderr.isatty() or "ipykernel" in sys.modules,
            **self.gepa_kwargs,
            "callbacks": [_Scores(), *(self.gepa_kwargs.get("callbacks") or ())],
        }


class _Scores:
    """Logs a line for each scored candidate. Proposals come too fast to read."""

    def on_valset_evaluated(self, event: dict[str, Any]) -> None:
        best = ", the best so far" if event["is_best_program"] else ""
        logger.info(
            "Candidate %d scores %.4g%s", event["candidate_idx"], event["average_score"], best
        )


def _default_threads(student: Student) -> int:
    configured: int = dspy.settings.num_threads
    return configured if student.runs_code or configured != DEFAULT_CONFIG.num_threads else _THREADS


def _student(program: Any) -> Student:
    if not isinstance(program, dspy.Module):
        raise ConfigError(f"student must be an instance of a dspy.Module, got {program!r}")
    student = Student(program)
    if not student.seed:
        raise ConfigError(
            "the program has no predictor to optimise. Predictors must be attributes of a module, "
            "and one that was compiled before is frozen."
        )
    return student


def _examples(name: str, given: Any) -> list[dspy.Example]:
    examples = [] if given is None else list(given)
    for index, example in enumerate(examples):
        if not isinstance(example, dspy.Example) or example._input_keys is None:
            raise ConfigError(
                f"{name}[{index}] must be an example that names its inputs, as in "
                "dspy.Example(question='2 + 2?', answer='4').with_inputs('question')"
            )
    return examples


def _details(result: Any, adapter: ProgramAdapter) -> DspyGEPAResult:
    """Return DSPy's results, with the kept `lessons`. Its best is the program that is returned."""
    details = DspyGEPAResult.from_gepa_result(result, adapter)
    if details.best_idx != result.best_idx:
        # A class that cannot be imported is saved whole, so the program loads without us.
        members = {"best_idx": result.best_idx, "__module__": DspyGEPAResult.__module__}
        details = type("ResultWithNamedBest", (DspyGEPAResult,), members)(**vars(details))
    vars(details)["lessons"] = result.lessons
    if result.best_outputs_valset is not None:
        vars(details)["best_outputs_valset"] = {
            row: [(index, dspy.Prediction(**o) if isinstance(o, dict) else o) for index, o in best]
            for row, best in result.best_outputs_valset.items()
        }
    return details
