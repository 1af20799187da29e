"""Resolves a metric's name, or picks the metric that suits the answers or a teacher's replies."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import attrs

from flashevolve.errors import ConfigError
from flashevolve.log.loading import import_code
from flashevolve.metrics.assertions import Assertions, is_assertion
from flashevolve.metrics.base import PureMetric, Scaled
from flashevolve.metrics.goal import CLASS_MEASURES
from flashevolve.metrics.json_replies import NO_JSON, json_in
from flashevolve.metrics.judge import Judge
from flashevolve.metrics.structured import (
    Items,
    JsonFields,
    ToolCalls,
    expected_json,
    list_kind,
    schema_faults,
)
from flashevolve.metrics.text import (
    Choice,
    Contains,
    Exact,
    Grade,
    Label,
    Math,
    Number,
    chosen_option,
    is_plain_number,
)
from flashevolve.rows.answers import (
    count_words,
    distinct_labels,
    expected_number,
    final_expression,
    final_number,
    has_decimal_comma,
    is_maths,
    label_key,
    last_box,
    letter_of,
    look_like_labels,
    options_in,
    reads_either_way,
)
from flashevolve.rows.dataset import Dataset
from flashevolve.rows.examples import MetricName
from flashevolve.rows.row import Row, accepted_answers, shown_input
from flashevolve.rows.table import excerpt, listing


def import_metric(reference: str) -> Callable[..., Any]:
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise ConfigError(f"Write the metric {reference!r} as module:function or file.py:function.")
    module = _import(location)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        functions = listing(key for key, value in vars(module).items() if inspect.isfunction(value))
        raise ConfigError(
            f"{location} has no function {name!r}. Its functions are: {functions or 'none'}."
        )
    _check_signature(reference, function)
    return function


def _import(location: str) -> ModuleType:
    if location.endswith(".py") and not Path(location).expanduser().is_file():
        raise ConfigError(f"There is no file {location!r} to take the metric from. Check the path.")
    try:
        return import_code(location)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{location}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"There is no module {location!r} in this folder or among the installed packages. "
                "Run from its folder, or name the metric as path/to/file.py:function."
            ) from None
        raise ConfigError(f"Importing {location} raised {type(error).__name__}: {error}") from error


def _check_signature(reference: str, function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function).bind("row", "reply")
    except ValueError:
        return  # Compiled functions may have no signature to check.
    except TypeError as error:
        raise ConfigError(
            f"The metric {reference} must take two arguments, (row, reply): {error}."
        ) from None


METRIC_NAMES = (
    "label", "exact", "contains", "number", "math", "choice", "list", "set", "json", "assertions",
    "judge", "calls", "grade", "macro-f1", *CLASS_MEASURES,
)  # fmt: skip

# The built-in metrics return (score, feedback). A user's may return anything, so check it.
Metric: TypeAlias = Callable[[Row, str], Any] | Judge | Scaled

# Enough for 0/1 classes and 0-5 ratings. More values than this are likely to be results.
_MAX_NUMERIC_LABELS = 6
_MAX_NAMED_LABELS = 1_000
# Above this share, the other answers are more likely slips than a different kind of task.
_MOSTLY = 0.75
_NUMERIC = re.compile(r"(?!.*[^\W\d]{3}).*\d.*|(?s:.*)#### .*")  # such as (1, 2) or 2x - 1
_GRADE_COLUMN = re.compile(r"(?:.*[\W_])?(grade|rating|stars|score)", re.IGNORECASE)
_WORDS_IN_A_SENTENCE = 7
_LABELLED = ("label", "grade", "macro-f1", *CLASS_MEASURES)
_WITH_NAMED_SCORES = "several rubrics, a metric of your own, or labels"
_USE_A_JUDGE = "--metric judge --rubric-file FILE"


def choose_metric(
    name: str | None,
    dataset: Dataset,
    *,
    rubric: str | Mapping[str, str] | None = None,
    schema: Mapping[str, Any] | None = None,
    score_range: Sequence[float] | None = None,
    goal: str | None = None,
    floors: Mapping[str, float] | None = None,
) -> tuple[str, Metric]:
    """Return the metric called `name`, or the default for `dataset`, and its name.

    `score_range` is the worst score and then the best. `goal` and `floors` name scores of a
    judge with several rubrics, of the user's function, or of labels.
    """
    if name is None and (rubric is not None or schema is not None):
        name = "json" if rubric is None else "judge"
    named = MetricName.parse(_default_for(dataset) if name is None else name)
    name, own = named.text, named.own
    kind, aim = (
        "" if own else name.partition(":")[0],
        dict[str, Any](goal=goal, floors=floors or {}),
    )
    if not own and kind not in METRIC_NAMES:
        raise ConfigError(
            f"There is no metric {name!r}. Use {', '.join(METRIC_NAMES)}, "
            "or your own as module:function or file.py:function."
        )
    for flag, value, used, users in (
        ("--rubric-file", rubric, name == "judge", "--metric judge"),
        ("--schema", schema, name in ("json", "judge"), "--metric json or judge"),
        ("--score-range", score_range, own or name == "judge", "a judge or a metric of your own"),
        ("--goal", goal, own or kind in ("judge", "label", "grade"), _WITH_NAMED_SCORES),
        ("--floor", floors or None, own or kind in ("judge", *_LABELLED), _WITH_NAMED_SCORES),
    ):
        if value is not None and not used:
            raise ConfigError(f"{flag} is for {users}, and the metric is {name}.")
    if own:
        function = import_metric(name)
        worst, best = score_range or (0, 1)
        is_plain = not (score_range or goal or floors)
        return name, function if is_plain else Scaled(function, worst, best, **aim)
    if name == "judge":
        if rubric is None:
            raise ConfigError("A judge needs --rubric-file FILE, saying what makes a reply good.")
        scale: dict[str, Any] = dict(zip(("worst", "best"), score_range or (), strict=False))
        return name, Judge(rubric, schema=schema, **scale, **aim)
    if not (dataset.answer or any(row["answer"] for row in dataset.used)) and schema is None:
        raise ConfigError(
            "Rows with no answer need a metric of your own (--metric file.py:function), "
            f"or a judge ({_USE_A_JUDGE})."
        )
    if kind in _LABELLED:
        return name, _labelled(name, dataset, **aim)
    return name, built_in(name, dataset.used, dataset.place_of, schema)


def _default_for(dataset: Dataset) -> str:
    """Take numbers for grades only if their column says so, since they may just name classes."""
    name = default_name(dataset.used)
    is_graded = name == "label" and _are_numbers({row["answer"] for row in dataset.used})
    return "grade" if is_graded and _GRADE_COLUMN.fullmatch(dataset.answer) else name


def _are_numbers(labels: Collection[str]) -> bool:
    return len(labels) > 2 and all(map(is_plain_number, labels))


def _labelled(name: str, dataset: Dataset, goal: str | None, floors: Mapping[str, float]) -> Label:
    """Make the metric for labels or grades, and refuse a class that some set has no row of."""
    kind, _, argument = name.partition(":")
    if kind in CLASS_MEASURES and not argument:
        raise ConfigError(f"Name the class, as in --metric {kind}:fraud, or use macro-f1.")
    metric = _label(dataset.used)
    if kind == "grade":
        metric = Grade(_scale(argument, metric.labels))
    elif kind != "label":
        goal = name
    metric = attrs.evolve(metric, goal=goal, floors=floors)
    sets = {"training": dataset.train, "validation": dataset.val, "held-out": dataset.test}
    for label in filter(None, (each.partition(":")[2] for each in (goal or "", *floors))):
        for which, rows in sets.items():
            if rows and label_key(label) not in {label_key(row["answer"]) for row in rows}:
                raise ConfigError(
                    f"No {which} row is {label}, so its score could not be measured there. "
                    "Add such rows, or use every row with --folds 3."
                )
    return metric


def _scale(listed: str, labels: Sequence[str]) -> Sequence[str]:
    """Return the grades that are listed, or else the answers' numbers with any gaps filled."""
    if listed:
        grades = [each.strip() for each in listed.split(",")]
        if stray := [x for x in labels if label_key(x) not in map(label_key, grades)]:
            raise ConfigError(f"The answer {excerpt(stray[0])} is not on the scale {listed}.")
        return grades
    if not all(map(is_plain_number, labels)):
        raise ConfigError("Give the grades in their order, as in --metric grade:low,medium,high.")
    whole = [int(float(x)) for x in labels if float(x).is_integer()]
    if len(whole) < len(labels) or max(whole) - min(whole) > _MAX_NAMED_LABELS:
        return sorted(labels, key=float)
    return list(map(str, range(min(whole), max(whole) + 1)))


def default_name(rows: Sequence[Row]) -> str:
    """Return the name of the built-in metric that suits these rows."""
    answers = [row["answer"] for row in rows]
    if any(row.get("calls") for row in rows):
        return "calls"
    if any("assertions" in row for row in rows) or 2 * sum(map(is_assertion, answers)) > len(rows):
        return "assertions"
    if any("options" in row for row in rows) or _mostly(list(map(_names_an_option, rows))):
        return "choice"
    if _mostly([bool(re.match(r"(```\w*\s*)?(\[\s*)?\{\s*['\"}]|\[\]\Z", a)) for a in answers]):
        return "json"
    distinct = set(answers)
    # 007 is a code, which 7 does not answer.
    numbers = {a for a in distinct if expected_number(a) and not re.match(r"0\d", a)}
    numeric = _mostly([answer in numbers for answer in answers])
    if _are_maths(answers):
        return "math"
    if any("answers" in row for row in rows):
        return "number" if numeric else "label" if _list_labels(rows) else "contains"
    if not numeric and (kind := list_kind(answers)):
        return kind
    if look_like_labels(answers) and not (numeric and len(distinct) > _MAX_NUMERIC_LABELS):
        return "label"
    return "number" if numeric else "contains"


def built_in(
    name: str,
    rows: Sequence[Row],
    place_of: Callable[[Row], str],
    schema: Mapping[str, Any] | None = None,
) -> PureMetric:
    """Make the built-in metric of this name, or refuse the first row that it cannot score."""
    if name != "assertions" and any("assertions" in row for row in rows):
        raise ConfigError(
            f"The answers are promptfoo's assertions, which {name} would take for text. "
            "Leave out --metric."
        )
    if name == "label":
        return _label(rows)
    if name == "math":
        return Math()
    if name == "number":
        _check_numbers(rows, place_of)
    metric = {
        "number": Number(),
        "exact": Exact(),
        "contains": Contains(),
        "choice": Choice(),
        "list": Items(ordered=True),
        "set": Items(ordered=False),
        "json": JsonFields(schema),
        "assertions": Assertions(),
        "calls": ToolCalls(),
    }[name]
    check_rows(metric, rows, place_of)
    return metric


def check_rows(metric: object, rows: Sequence[Row], place_of: Callable[[Row], str]) -> None:
    """Refuse the first row whose answer a metric for options, JSON or assertions cannot read."""
    if isinstance(metric, Choice | JsonFields | Assertions | ToolCalls):
        for row in rows:
            try:
                metric.describe(row)
            except ConfigError as error:
                raise ConfigError(f"{place_of(row)}: {str(error).rstrip('.')}.") from None


def metric_warnings(metric: Metric, dataset: Dataset) -> list[str]:
    """Say, before anything is spent, why a metric may score these rows badly."""
    return list(warnings_for(metric, dataset.used, dataset.place_of))


def warnings_for(
    metric: Metric, rows: Sequence[Row], place_of: Callable[[Row], str]
) -> Iterator[str]:
    """Yield the warnings of `metric_warnings`, for any rows."""
    if isinstance(metric, Contains | Exact):
        shortest = [min(accepted_answers(row), key=len) for row in rows]
        if 2 * len(sentences := list(filter(_is_a_sentence, shortest))) > len(rows):
            yield (
                f"The answers are whole sentences, such as {excerpt(sentences[0], 60)}. The "
                f"{type(metric).__name__.lower()} metric wants them word for word, so it will "
                f"score nearly every reply 0. Use a judge: {_USE_A_JUDGE} (in Python, Judge)."
            )
    if type(metric) is Label and not metric.goal and _are_numbers(metric.labels):
        yield (
            "The answers are numbers, and only the exact one scores. If they are grades on a "
            "scale, --metric grade gives credit for being near."
        )
    if isinstance(metric, Label | Contains) and _list_labels(rows):
        yield (
            "Some answers list several labels, and any one of them counts as right. "
            "If a reply must name them all, use --metric set."
        )
    if isinstance(metric, JsonFields) and metric.schema:
        for row in rows:
            wanted = expected_json(row)
            if wanted is not NO_JSON and (faults := schema_faults(metric.schema, wanted)):
                yield (
                    f"{place_of(row)}: the answer itself breaks the schema ({faults[0]}), "
                    "so no reply can score 1 there."
                )
                return


def describe_scoring(metric: Metric, row: Row) -> str:
    """Say how a reply to this row will be scored."""
    if isinstance(metric, PureMetric | Judge):
        return metric.describe(row)
    function = metric.function if isinstance(metric, Scaled) else metric
    scale = "Higher is better, and 1 is taken as perfect unless --score-range says otherwise."
    if isinstance(metric, Scaled):
        scale = f"{metric.worst:g} is the worst score, and {metric.best:g} the best."
    return f"Your function {getattr(function, '__name__', 'object')} scores it. {scale}"


def score_range(metric: object) -> tuple[float, float] | None:
    """Return the worst and best scores on a metric's own scale, if it declares one."""
    return (metric.worst, metric.best) if isinstance(metric, Judge | Scaled) else None


def _mostly(passed: Sequence[bool]) -> bool:
    return sum(passed) >= _MOSTLY * len(passed)


def _are_maths(answers: Sequence[str]) -> bool:
    """Say whether many answers are expressions, or some are and the others are numeric."""
    maths = set(filter(is_maths, set(answers)))
    numeric = [x in maths or bool(last_box(x) or _NUMERIC.fullmatch(x)) for x in answers]
    return bool(maths) and (_mostly(numeric) or 3 * sum(x in maths for x in answers) > len(answers))


def _names_an_option(row: Row) -> bool:
    """Say whether the answer is written as (B), or is a letter that the input lists."""
    letter = letter_of(row["answer"])
    return letter is not None and (")" in row["answer"] or letter in options_in(row["input"]))


def _list_labels(rows: Sequence[Row]) -> bool:
    """Say whether lists of answers draw on one small set, and are not each row's synonyms."""
    lists = {tuple(accepted_answers(row)) for row in rows}
    labels = [answer for answers in lists for answer in answers]
    return len(labels) > len(lists) and look_like_labels(labels)


def _is_a_sentence(answer: str) -> bool:
    words = count_words(answer)
    return words >= _WORDS_IN_A_SENTENCE or (words >= 4 and answer.endswith(tuple(".!?。")))


def _label(rows: Sequence[Row]) -> Label:
    if any(row.get("calls") and row.get("tools") for row in rows):
        raise ConfigError("The answers call tools, and are no labels. Leave out --metric.")
    labels = distinct_labels(answer for row in rows for answer in accepted_answers(row))
    if not 2 <= len(labels) <= _MAX_NAMED_LABELS:
        raise ConfigError(
            f"The label metric needs 2 to {_MAX_NAMED_LABELS:,} different answers, and the data "
            f"has {len(labels):,}. Check the --answer column, or use --metric exact or contains."
        )
    return Label(labels)


def _check_numbers(rows: Sequence[Row], place_of: Callable[[Row], str]) -> None:
    continental = next(filter(has_decimal_comma, {row["answer"]: 0 for row in rows}), None)
    for row in {row["answer"]: row for row in reversed(rows)}.values():
        answer = row["answer"]
        if not any(map(expected_number, accepted_answers(row))):
            problem = "is not a number. Correct it, or use --metric math, exact or contains"
        elif continental and reads_either_way(answer):
            problem = (
                f"is ambiguous, since {excerpt(continental)} has a decimal comma. "
                "Write the answers like 1234.5"
            )
        else:
            continue
        raise ConfigError(f"{place_of(row)}: the answer {excerpt(answer)} {problem}.")


# A teacher's replies, which say more than an answer does, and now and then hold none

_STATED = re.compile(
    r"[\W_]*(?:final )?(?:answer|label|category|class|classification|verdict)[*_ ]*:(.+)", re.I
)
_WRAPPING = " \t*`\"'“”"
_LONGEST_ANSWER, _WORDS_IN_AN_ANSWER = 80, 4
_NAMES_OF_KINDS = {
    Label: "label", Number: "number", Math: "math", Choice: "choice", JsonFields: "json",
    Contains: "contains",
}  # fmt: skip
_JUDGE_THEM = "To have them compared, give --metric judge --judge-model NAME (in Python, a Judge)"


def answers_in(
    rows: Sequence[Row], metric: str | PureMetric | None, schema: Mapping[str, Any] | None
) -> tuple[str, list[str | None]]:
    """Return the metric's name, and the answer that it finds in each reply, or None.

    Each row has a teacher's reply under `answer`. With no metric, one that suits them is chosen.
    """
    replies = [row["answer"] for row in rows]
    if isinstance(metric, PureMetric):
        names = (name for kind, name in _NAMES_OF_KINDS.items() if isinstance(metric, kind))
        name = next(names, "exact")
    else:
        name = metric or _name_for_replies(rows)
    named = MetricName.parse(name)
    match "" if named.own else named.text.partition(":")[0]:
        case _ if isinstance(metric, Label):
            return name, list(map(metric.settled_on, replies))
        case kind if kind in _LABELLED:
            return name, _labels_in(replies)
        case "json":
            return name, [_json_answer(reply, schema) for reply in replies]
        case "choice":
            return name, [chosen_option(row, row["answer"]) for row in rows]
        case "number":
            return name, [found.text if (found := final_number(x)) else None for x in replies]
        case "math":
            return name, [final_expression(reply) for reply in replies]
        case "contains" | "list" | "set":
            return name, list(map(_stated, replies))
    return name, list(replies)


def _name_for_replies(rows: Sequence[Row]) -> str:
    """Return the metric that suits a teacher's replies, or ask for one if they are free text."""
    if any(row.get("calls") for row in rows):
        return "calls"
    if all("options" in row for row in rows):
        return "choice"
    values = [json_in(row["answer"]) for row in rows]
    if _mostly([_is_json_answer(row["answer"], x) for row, x in zip(rows, values, strict=True)]):
        prose = list(filter(None, map(_own_sentence, values, map(shown_input, rows))))
        if 2 * len(prose) > len(rows):
            raise ConfigError(
                f"The teacher's JSON holds sentences, such as {excerpt(prose[0], 60)}, which no "
                f"other model would repeat. {_JUDGE_THEM}. To want them exactly, use --metric json."
            )
        return "json"
    stated = [{**row, "answer": _stated(row["answer"])} for row in rows]
    short = [row for row in stated if _is_short(row["answer"])]
    if len(short) >= _MOSTLY * len(rows):
        name, words = default_name(short), [count_words(row["answer"]) for row in short]
        if name not in ("contains", "assertions"):
            return name
        if _mostly([each <= _WORDS_IN_AN_ANSWER for each in words]):
            return "contains"
    longest = max((row["answer"] for row in rows), key=len)
    raise ConfigError(
        f"The teacher's replies are free text, such as {excerpt(longest, 60)}. {_JUDGE_THEM}. If "
        "only one thing in them counts, give --metric label, number, choice or your own."
    )


def _stated(reply: str) -> str:
    """Return what a last line such as "Answer: **spam**." gives, or else the whole reply."""
    found = _STATED.fullmatch(reply.rpartition("\n")[2])
    bare = (found[1] if found else reply).strip(_WRAPPING).removesuffix(".").strip(_WRAPPING)
    return bare or reply


def _is_short(answer: str) -> bool:
    return len(answer) <= _LONGEST_ANSWER and "\n" not in answer


def _labels_in(replies: Sequence[str]) -> list[str | None]:
    """Find the labels where most replies have them: as the whole answer, first or last."""
    places = (
        list(map(_stated, replies)),
        [_stated(re.split(r"\n|[.:,;] | [-\u2013\u2014] ", reply)[0]) for reply in replies],
        [_stated(reply.rpartition("\n")[2]) for reply in replies],
    )
    short = [list(filter(_is_short, texts)) for texts in places]
    usable = [n for n, texts in enumerate(short) if len(texts) >= _MOSTLY * len(replies)]
    if not usable:
        raise ConfigError(
            f"The teacher's replies are no labels, as in {excerpt(max(replies, key=len), 60)}. "
            f"{_JUDGE_THEM}."
        )
    place = next((n for n in usable if look_like_labels(short[n])), usable[0])
    # A sentence among labels is an aside or an excuse, and no class of its own.
    uses = Counter(map(label_key, short[place]))
    labels = [x for x in short[place] if uses[label_key(x)] > 1 or not _is_a_remark(x)]
    if not labels:
        return [None] * len(replies)
    metric, known = Label(distinct_labels(labels)), set(labels)
    spelled = {label_key(label): label for label in metric.labels}
    return [
        spelled[label_key(text)] if text in known else metric.settled_on(reply)
        for text, reply in zip(places[place], replies, strict=True)
    ]


def _is_a_remark(text: str) -> bool:
    return count_words(text) > _WORDS_IN_AN_ANSWER


def _is_json_answer(reply: str, value: Any) -> bool:
    """Say whether a reply is for the most part JSON that has objects, or an empty list."""
    items = value if isinstance(value, list) else [value]
    is_structure = all(isinstance(each, dict) for each in items)
    return is_structure and 3 * len(json.dumps(value, indent=1)) >= len(reply)


def _own_sentence(value: Any, asked: str) -> str:
    """Return a sentence in a JSON value that is not quoted from what was asked, if it has one."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, (_own_sentence(each, asked) for each in items)), "")
    return value if isinstance(value, str) and _is_a_sentence(value) and value not in asked else ""


def _json_answer(reply: str, schema: Mapping[str, Any] | None) -> str | None:
    if (value := json_in(reply)) is NO_JSON or (schema and schema_faults(schema, value)):
        return None
    return json.dumps(value, ensure_ascii=False)
