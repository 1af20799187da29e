"""Scores short answers: a label, an option, exact text, contained text, a number or maths."""

import atexit
import functools
import importlib.util
import json
import re
import subprocess
import sys
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from flashevolve._util.markup import without_reasoning
from flashevolve._util.processes import Child
from flashevolve.errors import ConfigError, StageFailed
from flashevolve.metrics.base import PureMetric
from flashevolve.metrics.goal import CLASS_MEASURES, OVERALL_MEASURES, Goal, HasGoal
from flashevolve.rows.answers import (
    LETTER,
    Options,
    Quantity,
    bare_number,
    expected_number,
    final_expression,
    final_labels,
    final_number,
    label_key,
    label_mentions,
    last_box,
    letter_of,
    named_option,
    options_in,
    without_scale,
)
from flashevolve.rows.row import accepted_answers
from flashevolve.rows.table import excerpt, listing


def _as_labels(labels: Iterable[str]) -> tuple[str, ...]:
    values = () if isinstance(labels, str) else tuple(labels)
    if not values or not all(isinstance(label, str) and label.strip() for label in values):
        raise ConfigError(f"'labels' must be a list of non-empty strings, not {labels!r}")
    return values


@attrs.frozen
class Label(PureMetric, HasGoal):
    """Right when the reply settles on the right label, as whole words in any case.

    A stated answer outranks labels that are mentioned on the way. Without one, the reply must hold
    no other label. The `goal` is accuracy, unless it is "macro-f1", or a measure of one class such
    as "f1:fraud", "recall:fraud" or "precision:fraud". Any of those can have `floors`.
    """

    labels: tuple[str, ...] = attrs.field(converter=_as_labels)

    def __attrs_post_init__(self) -> None:
        of_classes = (f"{each}:{label}" for label in self.labels for each in CLASS_MEASURES)
        self._check_names([*OVERALL_MEASURES, *of_classes], 0, 1)

    def aim(self) -> Goal:
        return Goal(self.goal, self.floors, by_class=self.goal is not None)

    def confusion(self, row: Mapping[str, Any], reply: str, *, is_right: bool) -> list[str | None]:
        """Return the row's label and the reply's, which is None unless it settles on one."""
        right = self._spelled(accepted_answers(row)[0])
        if is_right:
            return [right, right]
        found = [self._spelled(each) for each in self._found(row, without_reasoning(reply))]
        return [right, found[0] if len(found) == 1 and found != [right] else None]

    def settled_on(self, reply: str) -> str | None:
        """Return the one label that a reply gives, or None."""
        found = self._found({"answer": self.labels[0]}, reply)
        return self._spelled(found[0]) if len(found) == 1 else None

    def _spelled(self, label: str) -> str:
        alike = (each for each in self.labels if label_key(each) == label_key(label))
        return label if label in self.labels else next(alike, label)

    def _found(self, row: Mapping[str, Any], reply: str) -> list[str]:
        text = without_scale(self.labels, _normalized(reply))
        return final_labels(text, label_mentions((*self.labels, *accepted_answers(row)), text))

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        answers, found = accepted_answers(row), self._found(row, reply)
        answer, allowed = " or ".join(answers), f"Allowed answers: {listing(self.labels, most=40)}."
        if found and set(map(label_key, found)) <= set(map(label_key, answers)):
            return 1.0, f"Correct. {allowed}"
        if len(found) == 1:
            return 0.0, f"Wrong: the answer is {answer}, not {found[0]}. {allowed}"
        fault = "several answers" if found else "no allowed answer"
        return 0.0, f"Wrong: the reply gave {fault}. The answer is {answer}. {allowed}"

    def describe(self, row: Mapping[str, Any]) -> str:
        goal = f" The score of a set of rows is their {self.goal}." if self.goal else ""
        return (
            f"1 if the reply settles on the label {_quoted(accepted_answers(row))}, in any case; "
            f"else 0. The labels are {listing(self.labels, most=12)}.{goal}"
        )


@attrs.frozen
class Grade(Label):
    """Scores a grade by its nearness: 1 for the right one, and 0 for a whole scale away.

    `labels` are the scale in order. Numbers are as far apart as their values, and words are evenly
    spaced.
    """

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if len(set(self._values.values())) < 2:
            raise ConfigError(f"A scale needs two or more grades, got {listing(self.labels)}.")

    @property
    def _values(self) -> dict[str, float]:
        if all(map(is_plain_number, self.labels)):
            return {label: float(label) for label in sorted(self.labels, key=float)}
        return {label: place for place, label in enumerate(self.labels)}

    def aim(self) -> Goal:
        return attrs.evolve(super().aim(), grades=self._values)

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        score, feedback = super()._score(row, reply)
        (right, given), values = self.confusion(row, reply, is_right=score == 1), self._values
        if right is None or given is None or not {right, given} <= values.keys():
            return score, feedback
        span = max(values.values()) - min(values.values())
        return 1 - abs(values[right] - values[given]) / span, feedback

    def describe(self, row: Mapping[str, Any]) -> str:
        return (
            f"1 if the reply settles on the grade {_quoted(accepted_answers(row))}, and less the "
            f"further it is from that, on the scale {listing(self._values, most=12)}."
        )


def is_plain_number(text: str) -> bool:
    return re.fullmatch(r"-?\d{1,9}(\.\d+)?", text) is not None


@attrs.frozen
class Exact(PureMetric):
    """Right when the reply is the answer, apart from white space at either end."""

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        given, *wanted = (_composed(text).strip() for text in (reply, *accepted_answers(row)))
        if given in wanted:
            return 1.0, "Correct."
        return 0.0, f"Wrong: the reply must be exactly {_quoted(wanted)}, with nothing else."

    def describe(self, row: Mapping[str, Any]) -> str:
        return f"1 if the reply is exactly {_quoted(accepted_answers(row))}; else 0."


@attrs.frozen
class Contains(PureMetric):
    """Right when the reply holds the answer in the same case, from the start of a word.

    So "cat" is in "cats", but "valid" is not in "invalid". A number must be whole.
    """

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        answers, text = accepted_answers(row), _composed(reply)
        for answer in answers:
            if _holds(text, _composed(answer)):
                return 1.0, f"Correct: the reply contains '{answer}'."
        context = (
            f"{key}: {value}" for key, value in (row.get("additional_context") or {}).items()
        )
        wrong = f"Wrong: the reply must contain the answer {_quoted(answers)}, exactly as written."
        return 0.0, "\n".join([wrong, *context])

    def describe(self, row: Mapping[str, Any]) -> str:
        answers = _quoted(accepted_answers(row))
        return f"1 if the reply contains {answers}, in the same case; else 0."


@attrs.frozen
class Number(PureMetric):
    """Right when the reply's final number has the answer's value.

    It reads `1,234.50`, `-$5`, `2 1/2` and `1.5 million`, and `15%` matches 15 and 0.15. A decimal
    comma is read where it can mean nothing else. An expression, such as `3√2`, is no number.
    """

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        wanted, given = _numbers(row), final_number(reply)
        shown = " or ".join(number.text for number in wanted)
        if given and any(map(given.matches, wanted)):
            return 1.0, f"Correct: the answer is {shown}."
        fault = "the reply does not end on a plain number"
        if given:
            fault = f"the reply's final number is {given.text}"
        solution = f"\nWorked solution: {row['answer']}" if "\n" in str(row["answer"]) else ""
        return 0.0, f"Wrong: {fault}. The answer is {shown}.{solution}"

    def describe(self, row: Mapping[str, Any]) -> str:
        shown = " or ".join(number.text for number in _numbers(row))
        return f"1 if the reply's final number is {shown}, with no rounding; else 0."


def _numbers(row: Mapping[str, Any]) -> list[Quantity]:
    """Return the answers that are numbers. A list may also spell one out."""
    if found := list(filter(None, map(expected_number, accepted_answers(row)))):
        return found
    raise ConfigError(f"The number metric cannot score the answer {excerpt(str(row['answer']))}.")


@attrs.frozen
class Math(PureMetric):
    """Right when the reply's final expression equals the answer, as Math-Verify compares them.

    It needs the `math` extra. A comparison that takes over five seconds scores 0.
    """

    def __attrs_post_init__(self) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise ConfigError(
                "To compare answers that are maths, run: pip install 'flashevolve[math]'. "
                "To compare them as text, use --metric exact or contains."
            )

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        wanted, given = _expressions(row), final_expression(reply)
        if reply.strip() in wanted or any(_equal(each, given) for each in wanted):
            return 1.0, f"Correct: the answer is {wanted[0]}."
        solution = f"\nWorked solution: {row['answer']}" if last_box(str(row["answer"])) else ""
        fault = f"the reply's final answer is {excerpt(given, 200)}"
        return 0.0, f"Wrong: {fault}. The answer is {' or '.join(wanted)}.{solution}"

    def describe(self, row: Mapping[str, Any]) -> str:
        return f"1 if the reply's final answer equals {' or '.join(_expressions(row))}; else 0."


def _expressions(row: Mapping[str, Any]) -> list[str]:
    answers = accepted_answers(row)
    return [final_expression(x) if last_box(x) or "####" in x else x for x in answers]


# The library ends a comparison that never would by a signal, which needs a main thread of its own.
_COMPARER = r"""
import json, sys
from math_verify import LatexExtractionConfig, parse, verify
for line in sys.stdin:
    pair = [parse(r"$\boxed{%s}$" % x, [LatexExtractionConfig()]) for x in json.loads(line)]
    print(int(verify(*pair)), flush=True)
"""
_LONGEST_EXPRESSION = 1_000
_comparing = threading.Lock()


@functools.cache
def _comparer() -> subprocess.Popen[Any]:
    command, pipe = [sys.executable, "-P", "-c", _COMPARER], subprocess.PIPE
    child = Child(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
    atexit.register(child.__exit__)
    return child.process


def _equal(*expressions: str) -> bool:
    wanted, given = (re.sub(r"(?<!\\)\$|\\[()]", "", x).strip().rstrip(".") for x in expressions)
    if wanted.replace("dfrac", "frac").split() == given.replace("dfrac", "frac").split():
        return True
    numbers = expected_number(wanted), bare_number(given)
    if numbers[0] and numbers[1] and "," not in wanted + given:  # "1,2" may be two roots
        return numbers[0].matches(numbers[1])
    if len(given) > _LONGEST_EXPRESSION:
        return False
    pair = [re.sub(r"√(\d+|\w)", r"\\sqrt{\1}", x).replace("π", r"\pi ") for x in (wanted, given)]
    with _comparing:
        process = _comparer()
        assert process.stdin and process.stdout
        print(json.dumps(pair), file=process.stdin, flush=True)
        if verdict := process.stdout.readline():
            return bool(int(verdict))
        _comparer.cache_clear()
    raise StageFailed(f"Math-Verify ended while it compared {excerpt(given)} with the answer")


def _holds(text: str, answer: str) -> bool:
    if answer not in text:
        return False
    letter = rf"(?!\d){LETTER}"
    before = after = ""
    if answer[:1].isdigit():  # 250 is not in 1250, 1,250, 0.250 or -250
        before = r"(?<!\d)(?<!\d\.)(?<!(?<![\w%)-])[-−])"
        if re.match(r"\d{3}(?!\d)", answer):
            before += r"(?<!\d,)"
    elif re.match(letter, answer):
        before = f"(?<!{letter})"
    if answer[-1:].isdigit():  # nor in 2500, 250,000 or 250.5
        zeros = "0*+" if re.search(r"\.\d+\Z", answer) else ""
        after = zeros + r"(?!\d|,\d{3}(?!\d)|\.\d*[1-9])"
    return re.search(before + re.escape(answer) + after, text) is not None


def _normalized(reply: str) -> str:
    """Return a reply in NFKC form, in which 2½ must not become 21⁄2."""
    return unicodedata.normalize("NFKC", re.sub("(?=[¼-¾⅐-⅞])", " ", reply))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _quoted(answers: Iterable[str]) -> str:
    return " or ".join(f"'{answer}'" for answer in answers)


_USUAL_LETTERS = "ABCDE"


@attrs.frozen
class Choice(PureMetric):
    """Right when the reply settles on the right option, by its letter, its text, or both.

    The options are the row's `options`, or else those that its input lists.
    """

    def _score(self, row: Mapping[str, Any], reply: str) -> tuple[float, str]:
        options = options_of(row)
        right = right_letters(row, options)
        chosen = _chosen(options, right, reply)
        answer = _named(options, right[0])
        if len(chosen) == 1 and chosen[0] in right:
            return 1.0, f"Correct: the answer is {_named(options, chosen[0])}."
        if len(chosen) == 1:
            return 0.0, f"Wrong: the answer is {answer}, not {_named(options, chosen[0])}."
        fault = f"did not choose among {listing(chosen)}" if chosen else "named no option"
        return 0.0, f"Wrong: the reply {fault}. The answer is {answer}."

    def describe(self, row: Mapping[str, Any]) -> str:
        options = options_of(row)
        answer = " or ".join(_named(options, letter) for letter in right_letters(row, options))
        return f"1 if the reply settles on {answer}, by letter or text; else 0."


def options_of(row: Mapping[str, Any]) -> Options:
    given = row.get("options")
    return dict(given) if isinstance(given, Mapping) else options_in(row.get("input", ""))


def chosen_option(row: Mapping[str, Any], reply: str) -> str | None:
    """Return the letter of the one option that a reply settles on, or None."""
    chosen = _chosen(options_of(row), [], reply)
    return chosen[0] if len(chosen) == 1 else None


def right_letters(row: Mapping[str, Any], options: Options) -> list[str]:
    """Return the letters of a row's answers, or raise `ConfigError` if one has none."""
    letters = [named_option(options, each) or letter_of(each) for each in accepted_answers(row)]
    if letters[0] is None:
        raise ConfigError(f"the answer {excerpt(str(row['answer']))} names no option")
    return list(dict.fromkeys(filter(None, letters)))


def _chosen(options: Options, right: list[str], reply: str) -> list[str]:
    letters = {letter: letter for letter in (*(options or _USUAL_LETTERS), *right)}
    # A text that two options share, or that is itself a letter, tells nothing.
    uses = Counter(map(label_key, [*letters, *options.values()]))
    texts = {text: letter for letter, text in options.items() if uses[label_key(text)] == 1}
    meant = {**letters, **{text: letter for text, letter in texts.items() if text.strip()}}
    text = _normalized(reply)
    mentions = [m._replace(label=meant[m.label]) for m in label_mentions(tuple(meant), text)]
    if len(chosen := final_labels(text, mentions)) < 2:
        return chosen
    # Beside a capital or an option's text, a small letter is more likely a variable.
    sure = [m for m in mentions if m.end - m.start > 1 or not text[m.start].islower()]
    return final_labels(text, sure) or chosen


def _named(options: Options, letter: str) -> str:
    return f"{letter} ({options[letter]})" if options.get(letter) else letter
