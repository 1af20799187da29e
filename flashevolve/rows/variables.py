"""Finds and fills a prompt's variables, which are written `{name}`, `{{name}}` or `${name}`.

Other braces are text, and need no escaping: JSON examples, LaTeX, and code.
"""

import functools
import re
from collections.abc import Iterator, Mapping

_NAME = r"[^\W\d]\w*+(?:[.-]\w++)*+"
_VARIABLE = re.compile(
    rf"\{{\{{ *+(?P<double>{_NAME}(?: \w++){{0,4}}) *+\}}\}}|\{{(?P<single>{_NAME})\}}"
)
CODE_LANGUAGES = (
    "python|py|javascript|js|jsx|typescript|ts|tsx|java|kotlin|swift|c|cpp|c\\+\\+|csharp|cs|go|"
    "rust|rs|ruby|rb|php|perl|r|bash|sh|shell|zsh|powershell|awk|css|graphql|latex|tex"
)
# Each of these owns the single braces inside it.
_CODE = re.compile(
    rf"^[ \t]*+(?P<fence>`{{3,}}+|~{{3,}}+) *+(?:{CODE_LANGUAGES})[ \t\r]*+\n"
    r"(?s:.*?)(?:^[ \t]*+(?P=fence)|\Z)"
    r"|^(?:(?![ \t]*+[`~]{3})[^{\n]*+\n)++"  # lines with no brace, to pass over them quickly
    r"""|(?<![\w'"])(?-i:r?fr?)(?:"[^"\n]*+"|'[^'\n]*+')"""  # a Python f-string
    r"|\\(?!n\{)[a-z]++(?:\{[^{}\n]*+\})++"  # \boxed{answer}, \frac{a}{b}
    r"|(?:\^|(?<![^\W_]{2})_)\{\w++\}"  # x^{n}, a_{i}
    r"|\b(?:import|export|const|let|var) \{\w++\}(?= from\b| =|;)",
    re.IGNORECASE | re.MULTILINE,
)


def variables_in(text: str) -> list[str]:
    """Return the names of a text's variables, each once, in order of appearance."""
    return list(dict.fromkeys(name for name, _ in _occurrences(text)))


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace each variable that has a value. Others stay, and so do braces in the values."""
    parts, position, occurrences = [], 0, _occurrences(text)
    has_bare = any(x["single"] and not text.endswith("$", 0, x.start()) for _, x in occurrences)
    for name, found in occurrences:
        if name in values:
            before = text[position : found.start()]
            # Beside a bare {name}, the sign before a figure is a currency's.
            if found["single"] and not (has_bare and re.match(r"-?\d", values[name])):
                before = before.removesuffix("$")
            parts += [before, values[name]]
            position = found.end()
    return "".join([*parts, text[position:]])


@functools.lru_cache(maxsize=32)  # a prompt is filled for each row, and a long one is slow to read
def _occurrences(text: str) -> tuple[tuple[str, re.Match[str]], ...]:
    return tuple(_scan(text))


def _scan(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    spans = (found.span() for found in _CODE.finditer(text))
    start = end = 0
    for found in _VARIABLE.finditer(text):
        while end <= found.start():
            start, end = next(spans, (len(text), len(text)))
        if found["double"] or found.start() < start:
            yield found["double"] or found["single"], found
