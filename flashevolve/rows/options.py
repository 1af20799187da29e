"""Reads the options of a multiple-choice question, and finds which one an answer names."""

import re
import string
import unicodedata
from collections.abc import Callable, Mapping, Sequence

from flashevolve.errors import ConfigError
from flashevolve.rows.answers import label_key
from flashevolve.rows.cells import as_structure, as_text
from flashevolve.rows.table import name_key

Options = dict[str, str]
Question = tuple[Options, str]  # with its answer
Reading = Callable[[Options, str], str | None]

LETTERS = string.ascii_uppercase

_OPTION_NAME = re.compile(r"\(?([a-z])[.)]?|(?:option|choice|answer|opt|op|ending) ?([a-z]|\d\d?)")
_LIST_NAME = re.compile(r"(answer )?(options|choices|endings)")
_LETTER = re.compile(r"(?:option |choice )?[(\[]?([a-z])[.)\]]{0,2}", re.IGNORECASE)
_LETTERED = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[.):] +", re.MULTILINE)


def option_columns(columns: Sequence[str]) -> tuple[str, ...]:
    """Return the columns named like A, B, C or option 1, option 2, or the one that lists them."""
    found = {}
    for column in columns:
        if named := _OPTION_NAME.fullmatch(name_key(column)):
            found[named[1] or named[2]] = column
    for marks in (LETTERS.lower(), range(26), range(1, 27)):
        run = [found.get(str(mark)) for mark in marks]
        if len(run := run[: [*run, None].index(None)]) >= 2:
            return tuple(filter(None, run))
    return tuple(column for column in columns if _LIST_NAME.fullmatch(name_key(column)))[:1]


def read_options(cells: Sequence[object]) -> Options:
    """Return the options in a row's option columns, by letter. Empty ones are left out."""
    if len(cells) == 1:
        match as_structure(cells[0]):
            case {"text": list(texts)} | list(texts):
                cells = [each.get("text") if isinstance(each, dict) else each for each in texts]
            case dict() as by_letter:
                cells = list(by_letter.values())
            case other:
                return options_in(as_text(other))
    texts = [as_text(cell).strip() for cell in cells]
    # Some files write the letter into each option.
    if len(lettered := options_in("\n".join(texts))) == len(texts):
        return lettered
    return {letter: text for letter, text in zip(LETTERS, texts, strict=False) if text}


def options_in(text: str) -> Options:
    """Return the options that a text lists last, as in "(A) yes (B) no"."""
    marks: list[re.Match[str]] = []
    listed = marks
    for mark in _LETTERED.finditer(text):
        if mark[1] == "A":
            marks = [mark]
        elif marks and LETTERS.index(mark[1]) == len(marks):
            listed = marks = [*marks, mark]
    ends = [*(mark.start() for mark in listed[1:]), len(text)]
    return {
        mark[1]: text[mark.end() : end].partition("\n")[0].strip(" ,;")
        for mark, end in zip(listed, ends, strict=False)
    }


def written(options: Options) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in options.items())


def letter_of(answer: str) -> str | None:
    """Return the letter that an answer such as "c", "(C)" or "Option C" is."""
    found = _LETTER.fullmatch(unicodedata.normalize("NFKC", answer).strip())
    return found[1].upper() if found else None


def named_option(options: Mapping[str, str], answer: str) -> str | None:
    """Return the letter of the option that an answer gives by its letter, its text, or both."""
    if (letter := letter_of(answer)) in options:
        return letter
    both = _LETTERED.match(answer)
    for letter, text in options.items():
        if text == answer or (both and both[1] == letter and text == answer[both.end() :]):
            return letter
    return next((k for k, text in options.items() if label_key(text) == label_key(answer)), None)


def choose_reading(source: str, questions: Sequence[Question]) -> Reading | None:
    """Find how a file's answers name their options. None means that they mostly do not."""
    readings: list[Reading] = [named_option, _counted_from(0), _counted_from(1)]
    letters = [[read(*question) for question in questions] for read in readings]
    counts = [len(found) - found.count(None) for found in letters]
    best = [index for index, count in enumerate(counts) if count == max(counts)]
    if 2 * max(counts) <= len(questions):
        return None
    if any(letters[index] != letters[best[0]] for index in best):
        raise ConfigError(
            f"{source}: the answers are numbers, and nothing shows whether 1 means the first "
            "option or another. Write the answers as letters, with A for the first option."
        )
    return readings[best[0]]


def _counted_from(first: int) -> Reading:
    def read(options: Options, answer: str) -> str | None:
        number = re.fullmatch(r"(\d\d?)(?:\.0)?", answer)
        index = int(number[1]) - first if number else -1
        return LETTERS[index] if 0 <= index < len(LETTERS) and LETTERS[index] in options else None

    return read
