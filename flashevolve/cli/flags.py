"""Defines the flags that several commands share, checks their values, and applies them."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import time
from argparse import ArgumentParser
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError

if TYPE_CHECKING:
    from flashevolve.budget import Budget
    from flashevolve.models.model import Model
    from flashevolve.runtime.job import Job
    from flashevolve.usercode import Executor

# Checks on the values of flags, whether typed or read from a settings file.


N = TypeVar("N", int, float)


def bounded(kind: type[N], expected: str, holds: Callable[[float], bool]) -> Callable[[str], N]:
    """Return a flag's type for the finite numbers that meet a condition."""

    def read(typed: str) -> N:
        with contextlib.suppress(ValueError):
            if abs(value := kind(typed)) < math.inf and holds(value):
                return value
        raise argparse.ArgumentTypeError(f"must be {expected}, got {typed}")

    return read


whole = bounded(int, "a whole number above 0", lambda value: value > 0)
natural = bounded(int, "a whole number, 0 or more", lambda value: value >= 0)
amount = bounded(float, "a number above 0", lambda value: value > 0)
number = bounded(float, "a number", lambda _: True)


def text(typed: str) -> str:
    """Restore UTF-8 text that an ASCII locale has handed over as escaped bytes."""
    try:
        return typed.encode("utf-8", "surrogateescape").decode()
    except UnicodeError:
        return typed


def path(typed: str) -> str:
    """Marks a file's name, which in a settings file starts from that file's folder."""
    return typed


def member(typed: str) -> int | str:
    try:
        return typed if typed == "newest" else natural(typed)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"must be a number or newest, got {typed}") from None


def price(typed: str) -> tuple[float, ...]:
    with contextlib.suppress(ValueError):
        if 2 <= len(prices := tuple(map(float, typed.split(",")))) <= 5:
            return prices
    raise argparse.ArgumentTypeError(
        "must be two numbers, as in 0.15,0.60, and perhaps those of cached tokens, reasoning "
        f"tokens and cache writes, got {typed}"
    )


def given(**options: Any) -> dict[str, Any]:
    """Return the options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


# The flags that every search has: its folder, seed, staleness policy and budget.


def add_run_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="for the split and the search")
    add_new_run(parser)
    add_budget(parser)


def add_new_run(parser: ArgumentParser) -> None:
    add = parser.add_argument
    policies = "reflective, full, 'guarded(max_gap=3)', your file.py:Class, or sync for no overlap"
    add("--staleness", metavar="POLICY", help=policies)
    add("--run-dir", metavar="DIR", help="where to keep the run; default: a new folder in runs/")


def add_budget(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("budget, in total over all resumes").add_argument
    add("--max-metric-calls", type=whole, metavar="N", help="examples run and scored")
    add("--minutes", type=amount, metavar="M", help="of running time")
    add("--max-tokens", type=whole, metavar="N", help="sent and received")
    add("--max-cost", type=amount, metavar="X", help="the most to spend, in dollars")


def budget_asked(options: argparse.Namespace) -> Budget:
    from flashevolve.budget import Budget  # not for `--help`

    return Budget(
        metric_calls=options.max_metric_calls,
        tokens=options.max_tokens,
        cost=options.max_cost,
        minutes=options.minutes,
    )


def run_dir(options: argparse.Namespace) -> Path:
    """Return the run's folder, and name a new one if the flags give none."""
    if not options.run_dir:  # the suffix keeps apart commands that start in the same second
        options.run_dir = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return Path(options.run_dir).expanduser()


# The flags that name the rows, and say how a reply is scored.


_FORMATS = "CSV, TSV, JSON, JSONL, xlsx or Parquet, or hf:OWNER/NAME[:CONFIG][#SPLIT]"
_METRICS = (
    "label, macro-f1, f1:CLASS, recall:CLASS, precision:CLASS, grade, "
    "choice, number, math, exact, contains, list, set, json, calls, assertions, judge"
)


def add_data_flags(parser: ArgumentParser, *, required: bool) -> None:
    nargs = None if required else "?"
    parser.add_argument("data", metavar="DATA", nargs=nargs, help=f"examples as {_FORMATS}")
    add = parser.add_argument_group("columns, guessed by default").add_argument
    add("--input", action="append", type=text, default=[], metavar="COL", help="may be repeated")
    add("--answer", type=text, metavar="COL", help="the right answers; '' if there are none")
    add("--group", type=text, metavar="COL", help="rows with one value here stay together")
    teacher = "take the answers from this model's replies, so that rows need none"
    parser.add_argument("--teacher-model", metavar="NAME", help=teacher)
    add_scoring(parser)
    _add_settings(parser, "teacher")


def add_scoring(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("scoring").add_argument
    add("--metric", metavar="NAME", help=f"{_METRICS} or module:function; by default guessed")
    rubric = "what a judge model grades replies by; each of several is a score, named by its file"
    add("--rubric-file", action="append", type=path, metavar="FILE", help=rubric)
    add("--goal", type=text, metavar="NAME", help="of several named scores, the one to raise")
    add("--floor", action="append", type=text, metavar="NAME=X", help="the least for another")
    add("--schema", type=path, metavar="FILE", help="a JSON Schema that replies must follow")
    scale = "the scale of your metric or judge; 10 0 means that lower is better"
    add("--score-range", nargs=2, type=number, metavar=("WORST", "BEST"), help=scale)


# The flags that say where user code runs.


_FLAGS = {
    "workers": "--workers",
    "timeout": "--call-timeout",
    "env": "--worker-env",
    "address": "--cluster",
    "resources": "--worker-resources",
}
"""By the executor's argument that each one sets."""


def add_code_flags(
    parser: ArgumentParser, threads: str = "calls at once in threads; default: 64"
) -> None:
    add = parser.add_argument_group("your metric, and other code").add_argument
    add("--executor", metavar="NAME", help="threads (default, on resume too), processes or ray")
    add("--max-threads", type=whole, metavar="N", help=threads)
    add("--workers", type=whole, metavar="N", help="default: one for each CPU")
    add("--call-timeout", type=amount, metavar="S", help="kill a call that works for longer")
    add("--worker-env", metavar="NAME,...", help="keys and other variables that workers need")
    add("--cluster", metavar="HOST:PORT", help="default: the running one")
    add("--worker-resources", metavar="NAME=N,...", help="of the cluster; default: CPU=1")


def with_executor(job: Job, options: argparse.Namespace) -> Job:
    import attrs  # not for `--help`

    return attrs.evolve(job, **given(max_threads=options.max_threads), executor=_executor(options))


def _executor(options: argparse.Namespace) -> Executor | None:
    import inspect

    from flashevolve.usercode import executor_named

    name = options.executor or "threads"
    settings = given(
        workers=options.workers,
        timeout=options.call_timeout,
        env=options.worker_env and [each.strip() for each in options.worker_env.split(",")],
        address=options.cluster,
        resources=options.worker_resources and _resources(options.worker_resources),
    )
    kind = None if name == "threads" else executor_named(name)
    for setting in settings:
        if kind is None or setting not in inspect.signature(kind).parameters:
            raise ConfigError(
                f"{_FLAGS[setting]} does not apply to {name}. Drop it, or set --executor to "
                "one that takes it."
            )
    return kind(**settings) if kind else None


def _resources(typed: str) -> dict[str, float]:
    pairs = (each.partition("=") for each in typed.split(","))
    try:
        return {name.strip(): float(number) for name, _, number in pairs}
    except ValueError:
        raise ConfigError(
            f"--worker-resources takes amounts by name, as in CPU=2,GPU=0.5, got {typed}"
        ) from None


# The flags that name and set up the models.


DEFAULT_MODEL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"

_PREFIXES = {"task": "", "reflection": "reflection-", "judge": "judge-", "teacher": "teacher-"}
_USES = {
    "reflection": "writes the new prompts; default: --model",
    "judge": "scores replies where a model is the metric; default: --reflection-model",
}
_SWITCH = {"on": True, "true": True, "off": False, "false": False}

_temperature = bounded(float, "a number, 0 or above", lambda value: value >= 0)
_share = bounded(float, "a number above 0 and at most 1", lambda value: 0 < value <= 1)


def _switch(typed: str) -> bool:
    if typed.lower() not in _SWITCH:
        raise argparse.ArgumentTypeError(f"must be on or off, got {typed}")
    return _SWITCH[typed.lower()]


def _fields(typed: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text(typed)), dict):
            return value
    # What was typed is not quoted, since it may hold a key.
    raise argparse.ArgumentTypeError("""must be a JSON object, as in '{"top_k": 20}'""")


READ_AS_JSON = frozenset({_temperature, _share, _switch, _fields})
"""Types of flag that can be given any value of a settings file, written as JSON."""


def add_model_flags(
    parser: argparse.ArgumentParser,
    default: str = "as recorded",
    roles: Collection[str] = ("task", "reflection", "judge"),
    model_action: str = "store",
    uses: Mapping[str, str] = _USES,
) -> None:
    """Add `--model`, and the flags of each role. `default` and `uses` are for the help only."""
    add = parser.add_argument_group("models").add_argument
    named_models = f"PROVIDER/NAME, as in openai/gpt-6-luna; default: {default}"
    add("--model", action=model_action, metavar="NAME", help=named_models)
    for role in (role for role in roles if role in _USES):
        add(f"--{role}-model", metavar="NAME", help=uses.get(role, _USES[role]))
    add("--concurrency", type=whole, metavar="N", help="default: found by itself")
    for what in ("requests", "tokens"):
        add(f"--{what}-per-minute", type=whole, metavar="N", help="a limit for each key")
    add("--timeout", type=amount, metavar="S", help="for one call; default: 1200")
    for role in roles:
        _add_settings(parser, role)


def _add_settings(parser: argparse.ArgumentParser, role: str) -> None:
    prefix = _PREFIXES[role]
    add = parser.add_argument_group(f"settings of the {role} model").add_argument
    add(f"--{prefix}reply-tokens", type=whole, metavar="N", help="the limit on one reply")
    add(f"--{prefix}temperature", type=_temperature, metavar="T", help="0 is greedy")
    add(f"--{prefix}top-p", type=_share, metavar="P", help="sample from this top share")
    add(f"--{prefix}thinking", type=_switch, metavar="on|off", help="reasoning before a reply")
    add(f"--{prefix}extra-body", type=_fields, metavar="JSON", help="more fields to send")
    add(f"--{prefix}price", type=price, metavar="IN,OUT", help="of a million tokens")


def named_models(
    options: argparse.Namespace, default: str, *, judge: bool = False
) -> dict[str, Model]:
    """Return the models that the flags name. A judge is among them if named or asked for."""
    from flashevolve.models.model import Model  # not for `--help`

    names = {"task": options.model or default}
    names["reflection"] = getattr(options, "reflection_model", None) or names["task"]
    if (judging := getattr(options, "judge_model", None)) or judge:
        names["judge"] = judging or names["reflection"]
    return {role: Model(name) for role, name in names.items()}


def with_settings(
    models: Mapping[str, Model], options: argparse.Namespace, forwarded: Collection[str] = ()
) -> dict[str, Model]:
    """Return the models with their flags' settings.

    Roles with one model share its price, and the `forwarded` roles take `--price`.
    """
    import attrs  # not for `--help`

    shared = given(
        concurrency=options.concurrency,
        requests_per_minute=options.requests_per_minute,
        tokens_per_minute=options.tokens_per_minute,
        timeout=options.timeout,
    )
    if "task" not in models and len({str(model.source) for model in models.values()}) == 1:
        shared |= given(price=_flag(options, "task", "price"))
    prices: dict[str, Any] = {}
    for role in ("reflection", "judge", "teacher"):  # a teacher and its run are set up apart
        if name := _flag(options, role, "model"):
            prices[name] = prices.get(name) or _flag(options, role, "price")
    for role, model in models.items():
        own = _flag(options, "task" if role in forwarded else role, "price")
        prices[str(model.source)] = prices.get(str(model.source)) or own
    return {
        role: attrs.evolve(
            model, **shared | _settings(role, model, options, prices[str(model.source)])
        )
        for role, model in models.items()
    }


def check_prices(models: Mapping[str, Model], *, is_capped: bool) -> None:
    """Refuse a cap on cost if a price is unknown, and warn if a cost will be only a part."""
    from flashevolve.models.usage import price_of  # not for `--help`

    prices = {role: price_of(model) for role, model in models.items() if role in _PREFIXES}
    for role in (role for role in prices if prices[role] is None):
        name = source if isinstance(source := models[role].source, str) else f"the {role} model"
        wanted = f"{price_flag(role)} IN,OUT, the prices of a million tokens"
        if is_capped:
            raise ConfigError(
                f"--max-cost needs {wanted}, since none are known for {name}. Give 0,0 if it is "
                "free."
            )
        if any(each and each.output for each in prices.values()):
            note(f"warning: costs leave out {name}. To count it, give {wanted}.")


def price_flag(role: str) -> str:
    return f"--{_PREFIXES[role]}price"


def _flag(options: argparse.Namespace, role: str, name: str) -> Any:
    """Return the value of a role's flag, or None if it is unset or the command lacks it."""
    prefix = _PREFIXES.get(role, f"{role}-")
    return getattr(options, prefix.replace("-", "_") + name, None)


def _settings(
    role: str, model: Model, options: argparse.Namespace, shared_price: object
) -> dict[str, Any]:
    def flag(name: str) -> Any:
        return _flag(options, role, name)

    extra = model.extra if flag("extra_body") is None else flag("extra_body")
    return given(
        max_tokens=flag("reply_tokens"),
        temperature=flag("temperature"),
        thinking=flag("thinking"),
        extra={**extra, **given(top_p=flag("top_p"))},
        price=flag("price") or shared_price,
    )
