"""Measures and shortens text, and formats numbers and untrusted text for people."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

EAST_ASIAN = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_BYTES_PER_TOKEN = 4
_SHORTEST_SHARE = 200


def count_tokens(text: str) -> int:
    """Estimate a text's tokens: one for four bytes of UTF-8, or for each East Asian character."""
    size = len(text)
    if not text.isascii():
        # An East Asian character has three bytes, so one more makes it a whole token.
        size = len(text.encode(errors="replace")) + len(EAST_ASIAN.findall(text))
    return -(-size // _BYTES_PER_TOKEN)


def clip(text: str, limit: int) -> str:
    """Cut the middle out of a text, so that it has at most `limit` characters.

    Both ends stay, since a question or a traceback has its point at the end.
    """
    if len(text) <= limit:
        return text
    half = limit // 2 - 20
    if half < 1:
        return clip_end(text, limit)
    return f"{text[:half]}[... {len(text) - 2 * half:,} characters cut ...]{text[-half:]}"


def clip_end(text: str, limit: int) -> str:
    """Cut the end off a text, so that with an ellipsis it has at most `limit` characters."""
    return text if len(text) <= limit else text[: max(0, limit - 1)] + "…"


def one_line(text: object, limit: int) -> str:
    """Put a text on one line of at most `limit` characters."""
    line = " ".join(str(text).split())
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def fit(texts: Sequence[str], room: int, *, shortest: int = _SHORTEST_SHARE) -> list[str]:
    """Clip the longest texts to one length, no less than `shortest`, until together they fit."""
    lengths = sorted(map(len, texts))
    for done, length in enumerate(lengths):
        share = room // (len(lengths) - done)
        if length > share:
            return [clip(text, max(share, shortest)) for text in texts]
        room -= length
    return list(texts)


def differences(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[slice, slice]]:
    """Yield each stretch of `old` that differs, with the stretch of `new` that is in its place.

    What is left is a longest common subsequence. `difflib` takes seconds on a long prompt.
    """
    from rapidfuzz.distance import LCSseq  # not for `--help`

    old_end = new_end = 0
    for same in LCSseq.editops(old, new).as_matching_blocks():  # the last is empty
        if (same.a, same.b) != (old_end, new_end):
            yield slice(old_end, same.a), slice(new_end, same.b)
        old_end, new_end = same.a + same.size, same.b + same.size


# Control characters but tab and line feed, direction overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spell out each character that would act, hide or fail to encode, as in `\\x1b`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def encodable(text: str) -> str:
    """Spell out only the lone surrogates, since UTF-8 has no bytes for them."""
    return text.encode("utf-8", "backslashreplace").decode()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def score(value: float | None, sign: str = "") -> str:
    if value is None:
        return "–"
    return format(value, sign + (".3f" if abs(value) < 1e6 else ".3g")).replace("-", "−")


def gain(value: float) -> str:
    return score(value, "+")


def share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.0%}"


def money(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 else f"{Decimal(f'{cost:.3g}'):f}" if cost else "–"


def short(number: float) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:.3g}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min {rest} s"
