"""Finds the label, number or option that an answer names, or that a reply settles on."""

import functools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import attrs

from flashevolve.errors import ConfigError
from flashevolve.rows.cells import as_structure, as_text
from flashevolve.rows.table import field_name, name_key, named_like

# Labels


_MAX_LABELS = 200
_MAX_LABEL_LENGTH = 80

# Thai, Japanese, Chinese and Korean mark no boundary between a word and what follows it.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
LETTER = rf"[^\W_{_UNSPACED}\uac00-\ud7af]"
_JOINER = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")
_WORD_AHEAD = re.compile(
    r" +[\"'*]*(?!(?:is|was|and|or|because|since|as|seems|fits|would be)\b)(\w)"
)
_SENTENCE_START = re.compile(r"(?:\A|[.!?:\n])[\s\"'*(-]*\Z")
_INSIDE_WORD_BEFORE = re.compile(r"(?:\w['’]|\b[A-Za-z]\.)\Z")
_INSIDE_WORD_AFTER = re.compile(r"['’]\w|\.[A-Za-z]\.|-[a-z]")


class Mention(NamedTuple):
    """A label, and where a text has it."""

    label: str
    start: int
    end: int


def label_key(label: str) -> str:
    """Return one key for "Not spam", "not_spam" and "NOT-SPAM."."""
    return _JOINER.sub(" ", _bare(label)).casefold()


def distinct_labels(answers: Iterable[str]) -> tuple[str, ...]:
    """List each label once, in its most common spelling, sorted."""
    spellings: dict[str, str] = {}
    for answer, _ in Counter(answers).most_common():
        spellings.setdefault(label_key(answer), answer)
    return tuple(spellings[key] for key in sorted(spellings))


def look_like_labels(answers: Sequence[str]) -> bool:
    """Say whether the answers are short and few, and mostly come up more than once."""
    if any(len(answer) > _MAX_LABEL_LENGTH for answer in answers):
        return False
    counts = Counter(map(label_key, answers))
    seen_once = sum(count == 1 for count in counts.values())
    return 2 <= len(counts) <= _MAX_LABELS and 3 * seen_once <= len(answers)


def count_words(text: str) -> int:
    """Count the words that have letters. In a script with no spaces, two characters make one."""
    unspaced = len(re.findall(f"[{_UNSPACED}]", text))
    return len(re.findall(r"(?<!\S)\W?[^\W\d_]", text)) + unspaced // 2


def label_mentions(labels: tuple[str, ...], text: str) -> list[Mention]:
    """List every place where a text in NFKC form holds a label as whole words."""
    pattern, by_group = _compile(labels)
    matches = (match for match in pattern.finditer(text) if not _is_prose_letter(match))
    return [
        Mention(by_group[match.lastgroup or ""], *match.span())
        for match in matches
        if not (match[0][-1].isdigit() and _is_a_term(text, *match.span()))
    ]


def without_scale(labels: Sequence[str], text: str) -> str:
    """Drop the scale from grades, as in "4/5" or "a scale of 1 to 5", if the labels are on it."""
    if not all(re.fullmatch(r"\d+(\.\d+)?", label) for label in labels):
        return text
    text = re.sub(r"(?i)\bscale (?:of|from) \d+ ?(?:to|[-\u2013]) ?\d+", "scale", text)
    tops = "|".join(str(top) for top in (5, 10, 100) if top >= max(map(float, labels)))
    return re.sub(rf"(?<=\d)\**{_OUT_OF}(?:{tops or '(?!)'})(?![.,]?\d)", "", text)


@functools.lru_cache(maxsize=16)
def _compile(labels: tuple[str, ...]) -> tuple[re.Pattern[str], dict[str, str]]:
    # Longest first, so that "not spam" is used up before "spam" can match inside it.
    ordered = sorted(distinct_labels(labels), key=len, reverse=True)
    by_group = {f"label{index}": label for index, label in enumerate(ordered)}
    choices = (f"(?P<{group}>{_whole_word(label)})" for group, label in by_group.items())
    return re.compile("|".join(choices), re.IGNORECASE), by_group


def _bare(label: str) -> str:
    text = unicodedata.normalize("NFKC", label).strip()
    whole = re.fullmatch(r"(-?\d+)\.0+", text)  # as pandas writes a column that has gaps
    return whole[1] if whole else text.rstrip(".") or text


def _whole_word(label: str) -> str:
    text = _bare(label)
    pattern = r"[\s_-]+".join(map(re.escape, _JOINER.split(text)))
    if re.match(LETTER, text[:1]):
        pattern = f"(?<!{LETTER})" + (r"(?<!\d[.,])" if text[0].isdigit() else "") + pattern
    if re.match(LETTER, text[-1:]):
        pattern += (r"(?:\.0+)?(?![.,]\d)" if text[-1].isdigit() else "") + f"(?!{LETTER})"
    return pattern


def _is_prose_letter(match: re.Match[str]) -> bool:
    """Say whether a one-letter match is the article "a", the pronoun "I", or part of "I'd"."""
    letter, text = match[0], match.string
    if not re.fullmatch("[A-Za-z]", letter):
        return False
    before = text[max(0, match.start() - 20) : match.start()]
    if _INSIDE_WORD_BEFORE.search(before) or _INSIDE_WORD_AFTER.match(text, match.end()):
        return True
    word = _WORD_AHEAD.match(text, match.end())
    if word is None:
        return False
    if letter == "A":
        return word[1].islower() and _SENTENCE_START.search(before) is not None
    return letter in "aIi"


# Numbers


# How a reply opens its answer in other languages. Some put the adjective after the noun.
_ANSWER_ABROAD = (
    r"\b(?:antwort|lösung|ergebnis|réponse|respuesta|resposta|risposta|antwoord|svar(?:et)?|vastaus"
    r"|odpowiedź|odpověď|odpoveď|válasz|răspuns(?:ul)?|cevap|yanıt|jawaban(?:nya)?|jawapan|sagot"
    r"|jibu|đáp án|trả lời|ответ|відповідь|отговор|απάντηση|ה?תשובה|(?:ال)?[إا]جابة|(?:ال)?جواب"
    r"|پاسخ|उत्तर|जवाब|উত্তর|பதில்)(?: [^\W\d]{4,})?"
    r"[*\s]{0,4}(?:[:：—]|(?:ist|lautet|est|es|é|è|is|är|er|on|to|je|este|adalah|là|είναι|هي|هو|היא)\b:?)"
    r"|(?:答案|答え|正解|解答|回答|정답|답변?|คำตอบ)[*\s]{0,4}(?:是|为|為|は|은|คือ|[:：])"
)
_OUT_OF = r"(?: ?/ ?| (?:out of|of|von|sur|de|su) )"
_UNITS = {
    "%": Fraction(1, 100),
    "percent": Fraction(1, 100),
    "thousand": Fraction(10**3),
    "million": Fraction(10**6),
    "billion": Fraction(10**9),
    "trillion": Fraction(10**12),
}
_CURRENCY = "[$€£¥₹]"
_NUMBER = re.compile(
    rf"""(?<![a-z\d^])(?<!\d\.)
    (?P<minus>(?<![)%])-)?(?:{_CURRENCY}[ ]?(?P<late_minus>-)?)?
    (?:(?P<whole>\d+)[ ](?=[1-9]\d?/[1-9]\d?(?![\d/])))?
    (?P<digits>(?:[1-9]\d{{0,2}}(?:,\d{{2,3}}){{0,20}},\d{{3}}(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+)
    (?P<exponent>e[-+]?\d{{1,3}}(?!\d))?
    (?:(?P<over>/|[ ]/[ ]|[ ]out[ ]of[ ])(?P<divisor>[1-9]\d*))?
    (?:[ ]?(?P<unit>%|(?:percent|thousand|million|billion|trillion)\b))?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_GRADE = r"(?:score|rating|grade)"
# From the firmest way of marking a number to the loosest.
_MARKERS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        "####",
        rf"\b(?:answer|result)\b[*\s]{{0,4}}(?:is\b:?|:|=)|{_ANSWER_ABROAD}",
        rf"(?:^|[.!] |final |overall )[\s*#\"{{]{{0,9}}{_GRADE}[*\"]{{0,2}}:",
    )
]
_ON_A_SCALE = re.compile(rf"(?:{_GRADE}|(?:rate|give) (?:it|this))\D{{0,30}}\Z", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_WRAPPING = re.compile(
    r"\\(?:text|mbox|mathrm)\w*\{[^{}\d]*\}(?:\^\d)?"
    r"|\\(?:text|math)\w*|\\[,;! ]|[{}°]|\*\*(?=[\d$])(?<![\w)]\*\*)"
)
_UNIT = re.compile(
    r"(?<=\d) +(?!pi\b|\w+illion|thousand|[xyzin]\b)[^\W\d]+(?:[ /][^\W\d]+)*(?:\^\d)?\s*\Z"
)
# What joins a number to a larger expression, of which it is not the value.
_OPERATOR = r"(?:[+×÷·±]|\\(?:times|cdot|div|pm)\b)"
_TERM_BEFORE = re.compile(
    rf"(?:[√^]|sqrt|\\[dt]?frac|\\(?:log|ln|sin|cos|tan)|\}}\{{"
    rf"|(?:[\d)}}π]|pi|(?<![a-zA-Z])[a-z]) ?"
    rf"(?:{_OPERATOR}|[*/]))[ ({{]*\Z|(?:[}}π]|(?<![a-z])[xyz]) ?- ?\Z"
)
_SYMBOL = r"(?:[√π]|\\(?:sqrt|pi|ln|log|sin|cos|tan|[dt]?frac)(?![a-z])|(?:sqrt|pi)\b)"
_TERM_AFTER = re.compile(
    rf"[xyzin]\b|[²³]|\^(?!\{{?\\circ)| ?{_SYMBOL}| \d+[/⁄]\d"
    rf"| ?- ?(?:\d*{_SYMBOL}|\d+[xyzin]\b|[xyz]\b)"
    rf"| ?(?:{_OPERATOR}|[*/]) ?(?:[\d(]|{_SYMBOL}|[xyzin]\b)"
)
_LEAD_IN = re.compile(
    r"(?:[\s*_`$({\[~≈+]|\\[(\[]|\\(?:text|math)\w*|approximately|about|[a-z] ?=)*", re.IGNORECASE
)
_LIST_ITEM = re.compile(r"\d+[.)] +\S")
_SUM_AHEAD = re.compile(r" *(?:[-+*/x×÷]|\\times|\\cdot)[ $(]*\d[^=\n]{0,200}=| *=")
_AFFIX = re.compile(rf"(?:{_CURRENCY}|USD|EUR|GBP|[\s.+])*")
_REWRITES: list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]] = [
    (re.compile(r"(?<=\d)(?=\\[dt]?frac|[¼-¾⅐-⅞])"), " "),
    (re.compile("[¼-¾⅐-⅞]"), lambda x: unicodedata.normalize("NFKC", x[0]).replace("⁄", "/")),
    (re.compile(r"\\[dt]?frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))"), r"\1\2/\3\4"),
    (re.compile(r"\^\{?\\circ\}?"), "°"),
    (re.compile(r"\^\{(-?\d+)\}"), r"^\1"),
    (re.compile(r"(?<=\d) ?(?:\\times|\\cdot|[x×*]) ?10\^(?=-?\d)"), "e"),
    (re.compile(r"\{,\}|,\\!"), ","),
    (re.compile(r"(?<=\d)(?:\\,|[\u00a0\u202f\u2009'’])(?=\d{3}(?!\d))"), ""),
    (re.compile(r"\\([$%])"), r"\1"),
    (re.compile("[−–]"), "-"),
]
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．－％", "0123456789.-%")
# Only what cannot be read the English way: 1,5 and 1.234,5 and 1.200.000, but not 1,234.
_CONTINENTAL = re.compile(
    r"(?<!\d)(?<!\d[.,])(?![1-9]\d{0,2},\d{3}(?!\d))"
    r"(?:(?:\d{1,3}(?:\.\d{3})+|\d+),\d+|\d{1,3}(?:\.\d{3}){2,})(?![.,]?\d)"
)
_EITHER_WAY = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*")
_DELIMITED = re.compile(
    r"(?:(?<!\\)\$\$?|\\[(\[])(.{1,2000}?)(?:(?<!\\)\$\$?(?!\d)|\\[)\]])", re.DOTALL
)
_PROSE = re.compile(
    r"\n|(?<![\w\\{^*])(?!(?:sqrt|pi|sin|cos|tan|log|ln|exp|[xyz]+|[abc]+)\b|(?:or|and) [-\d\\])"
    r"[^\W\d_]{2,}\b(?![\^}])"
)
_NOTATION = re.compile(
    r"\\(?:[dt]?frac|sqrt|pi|infty|cdot|times|circ|begin|left|pm|log|ln|sin|cos|tan)(?![a-z])"
    r"|[√π]|sqrt\(|[\w)]\^[-\w{]|\d[a-z] ?[+=]|\A\$.*\d.*\$\Z"
)
_LEDGER_NEGATIVE = re.compile(rf"\(({_CURRENCY}?[\d.,]+)\)|([\d.,]+)-")


@attrs.frozen
class Quantity:
    """A number as written. `figure` is the part before a unit such as "%" or "million"."""

    text: str
    figure: Fraction
    unit: Fraction = Fraction(1)

    def matches(self, other: "Quantity") -> bool:
        """Compare two values. 15% matches 0.15, and also 15, whose unit is in the question."""
        if 1 in (self.unit, other.unit) and _same(self.figure, other.figure):
            return True
        return _same(self.figure * self.unit, other.figure * other.unit)


def final_number(reply: str) -> Quantity | None:
    """Return the number that a reply marks as its answer or, failing that, its last.

    An expression, such as 3√2, gives None: none of its figures is its value.
    """
    text = _plain(reply)
    if re.search(r"[\d\\]", box := last_box(text)):
        return bare_number(box)
    match = next(filter(None, (_marked(text, marker) for marker in _MARKERS)), None)
    return _quantity(match or next(reversed(list(_NUMBER.finditer(text))), None))


def expected_number(answer: str) -> Quantity | None:
    """Read an answer that is one number, or a solution that ends in #### or a box."""
    if box := last_box(text := _plain(answer)):
        return bare_number(box)
    if marked := _marked(text, _MARKERS[0]):
        return _quantity(marked)
    return _lone_number(re.sub(r" \([^\W\d][^\d()]*\)\Z", "", answer))  # as in "9 (apples)"


def last_box(text: str) -> str:
    """Return what a text's last \\boxed{} holds, or "" if it has none."""
    start, depth = max((box.end() for box in _BOX.finditer(text)), default=len(text)), 1
    for brace in re.compile(r"(?<!\\)[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return text[start : brace.start()]
    return ""


def final_expression(reply: str) -> str:
    """Return the maths that a reply boxes or states as its answer or, failing that, its last."""
    if box := last_box(reply):
        return box
    starts = (found.end() for marker in _MARKERS[:2] for found in [*marker.finditer(reply)][-1:])
    text = reply[(start := next(starts, 0)) :]
    found = [x for x in _DELIMITED.findall(text) if x.strip()] or [
        x for x in _PROSE.split(text) if re.search(r"[\d\\π^]", x)
    ]
    return str((found or [text])[0 if start else -1]).strip(" \n*:,/").rstrip(".*")


def is_maths(answer: str) -> bool:
    """Say whether an answer is an expression and no plain number, or a solution that boxes one."""
    text = re.sub(r"\\\w+\{[a-zA-Z ]+\}", "", last_box(answer) or answer)
    return bool(_NOTATION.search(text)) and not (_PROSE.search(text) or expected_number(answer))


def bare_number(maths: str) -> Quantity | None:
    """Return the number that some maths comes down to, less its units, if it is just one."""
    return _lone_number(
        _UNIT.sub("", _WRAPPING.sub("", re.split(r"[=≈]|\\approx", _plain(maths))[-1]))
    )


def _lone_number(answer: str) -> Quantity | None:
    # In a reply, brackets and spaces are prose. Around a lone number they are notation.
    text = re.sub(r"(?<=\d) (?=\d{3}(?!\d))", "", answer.strip())
    negative = _LEDGER_NEGATIVE.fullmatch(text)
    text = _plain(negative.expand(r"-\1\2") if negative else text)
    match = _NUMBER.search(text)
    if match and _AFFIX.fullmatch(text[: match.start()] + text[match.end() :]):
        return _quantity(match)
    return None


def has_decimal_comma(answer: str) -> bool:
    return "####" not in answer and _CONTINENTAL.search(answer) is not None


def reads_either_way(answer: str) -> bool:
    """Say whether the value turns on the decimal mark, as that of 1,234 or 1.234 does."""
    return _EITHER_WAY.fullmatch(answer) is not None


def _plain(text: str) -> str:
    text = text.translate(_FULL_WIDTH)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _CONTINENTAL.sub(lambda match: match[0].replace(".", "").replace(",", "."), text)


def _marked(text: str, markers: re.Pattern[str]) -> re.Match[str] | None:
    for marker in reversed(list(markers.finditer(text))):
        if number := _number_after(text, marker.end()):
            is_heading = marker[0] == "####" or "\n" in text[marker.end() : number.start()]
            if not (is_heading and _LIST_ITEM.match(text, number.start())):
                return number
    return None


def _number_after(text: str, start: int) -> re.Match[str] | None:
    """Find the number at `start` or, if a sum begins there, the result that it states."""
    while (lead_in := _LEAD_IN.match(text, start)) and (
        number := _NUMBER.match(text, lead_in.end())
    ):
        working = _SUM_AHEAD.match(text, number.end())
        if working is None:
            return number
        start = working.end()
    return None


def _is_a_term(text: str, start: int, end: int) -> bool:
    """Say whether the number at this place is only a part of an expression."""
    before = _TERM_BEFORE.search(text, max(0, start - _LOOK_AROUND), start)
    return bool(before or _TERM_AFTER.match(text, end))


def _quantity(match: re.Match[str] | None) -> Quantity | None:
    if match is None or _is_a_term(match.string, *match.span()):
        return None
    figure = Fraction(Decimal(match["digits"].replace(",", "") + (match["exponent"] or "")))
    divisor = Fraction(Decimal(match["divisor"] or 1))
    sign = -1 if match["minus"] or match["late_minus"] else 1
    graded = _ON_A_SCALE.search(match.string, max(0, match.start() - 50), match.start())
    if match["over"] and (graded or "of" in match["over"]):  # both 4 and 0.8 match "Score: 4/5"
        return Quantity(match[0], sign * figure, 1 / divisor)
    figure = Fraction(Decimal(match["whole"] or 0)) + figure / divisor
    return Quantity(match[0], sign * figure, _UNITS.get((match["unit"] or "").lower(), Fraction(1)))


def _same(a: Fraction, b: Fraction) -> bool:
    if a.denominator == b.denominator == 1:
        return a == b
    # Forgives only floating-point noise, as in 0.30000000000000004.
    return abs(a - b) * 10**14 <= max(abs(a), abs(b))


# The answer that a reply settles on, among those that it mentions on the way


_NOUN = (
    "answer|label|choice|option|category|class|classification|sentiment|intent|diagnosis|verdict"
)
_IS = r"""["'*_\s]{0,4}(?:(?:is|would be|should be|must be)\b:?|[:=])"""
# From the firmest way of stating an answer to the loosest.
_STATEMENTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"\\boxed\s*\{{|<answer>|\bfinal[ _](?:{_NOUN}){_IS}",
        rf"\b(?:answer|(?:correct|best|right) (?:{_NOUN})){_IS}"
        rf"|{_ANSWER_ABROAD}"
        r"|\bI(?:'d|'ll| would| will)? (?:choose|pick|select|go with)\b",
        rf"\b(?:{_NOUN}|{_GRADE}){_IS}|^####",
    )
]
_FILLER = re.compile(
    r"""(?:[\s"'“”‘’*_`$:(\[{]|\\(?:text|math)\w*"""
    r"|(?:option|choice|clearly|definitely|probably|therefore|most|likely|the|an?|la|opción|opção)\b)*+",
    re.IGNORECASE,
)
_ALTERNATIVE = re.compile(r"""[\s"'*)\],]*+(?:or|and|/|&)[\s"'*(\[]*+(?:option )?\(?""", re.I)
_COMMA = re.compile(r"""["'*)\]]*+,[\s"'*(\[]*+""")
_ENDS_ITEM = re.compile(r"""["'*)\]} ]*+(?:[,.\n]|or\b|and\b|\Z)""")
_SENTENCE_BREAK = re.compile(r"[.!。\n]")
_LOOK_AROUND = 40


def final_labels(text: str, mentions: Sequence[Mention]) -> list[str]:
    """Return the labels that a reply gives as its answer. More than one is a hedge.

    A statement such as "the answer is B" wins, then a label that makes up a whole sentence.
    With neither, every label that is mentioned counts.
    """
    starting = {mention.start: index for index, mention in enumerate(mentions)}
    for start in statement_ends(text):
        filler = _FILLER.match(text, start)
        assert filler is not None
        found = (starting[at] for at in range(start, filler.end() + 1) if at in starting)
        if (first := next(found, None)) is not None:
            return _distinct(_alternatives(text, mentions[first:]))
    alone = _distinct([mention for mention in mentions if _stands_alone(text, mention)])
    return alone if len(alone) == 1 else _distinct(mentions)


def statement_ends(text: str) -> Iterator[int]:
    """Yield where each statement's answer would start, the firmest and latest first."""
    for pattern in _STATEMENTS:
        yield from reversed([found.end() for found in pattern.finditer(text)])


def _alternatives(text: str, mentions: Sequence[Mention]) -> list[Mention]:
    """Return the first mention, and those that follow it as in "A, B or C"."""
    joined = [mentions[0]]
    for mention in mentions[1:]:
        gap = joined[-1].end, mention.start
        listed = _COMMA.fullmatch(text, *gap) or _ALTERNATIVE.fullmatch(text, *gap)
        same = mention.label == joined[0].label and gap[1] - gap[0] <= 4  # as in "(B) Paris"
        hedged = listed and ("or" in listed[0].lower() or _ENDS_ITEM.match(text, mention.end))
        if not (same or hedged):
            break
        joined.append(mention)
    return joined


def _stands_alone(text: str, mention: Mention) -> bool:
    before = _SENTENCE_BREAK.split(text[max(0, mention.start - _LOOK_AROUND) : mention.start])[-1]
    after = _SENTENCE_BREAK.split(text[mention.end : mention.end + _LOOK_AROUND])[0]
    before = re.sub(r"\(?\b[A-Z]\)", "", before)
    return not re.search(r"[^\W_]|\?", before + after)


def _distinct(mentions: Sequence[Mention]) -> list[str]:
    return list(dict.fromkeys(mention.label for mention in mentions))


# The options of a multiple-choice question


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
        if named := _OPTION_NAME.fullmatch(
            name_key(field_name(column) if "." in column else column)
        ):
            found[named[1] or named[2]] = column
    for marks in (LETTERS.lower(), range(26), range(1, 27)):
        run = [found.get(str(mark)) for mark in marks]
        if len(run := run[: [*run, None].index(None)]) >= 2:
            return tuple(filter(None, run))
    return tuple(named_like(_LIST_NAME, columns)[:1])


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
