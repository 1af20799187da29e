"""Says what a prompt needs from a row, and renders it: as a Jinja template, or as plain text.

A text is Jinja if it has what only Jinja would have: a statement, a comment, or an expression that
is more than a name. Marks inside fenced code do not count, since a plain prompt may well show a
template there. Any other text has only the variables of `variables.py`. Where its file is known to
be Jinja, it is filled as Jinja would fill it. A row's values are never rendered in their turn.
A text that is one raw block is a literal, and does not make the texts beside it Jinja.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import SandboxedEnvironment

from flashevolve.errors import ConfigError
from flashevolve.rows.cells import as_plain, as_structure, as_text
from flashevolve.rows.variables import CODE_LANGUAGES, fill, variables_in

_SEPARATOR = "\n\x1e\n"
_FENCED_CODE = re.compile(
    rf"^[ \t]*+(`{{3,}}+|~{{3,}}+) *+(?:{CODE_LANGUAGES}|html|jinja2?|django|liquid|twig|vue)"
    r"[ \t\r]*+\n.*?(?:^[ \t]*+\1|\Z)",
    re.IGNORECASE | re.MULTILINE | re.DOTALL,
)
_TAG = re.compile(
    r"\{%[-+]?\s*+(?:(?:end)?(?:if|for|set|raw)\b|[a-z]++\s[^{}]*?%\})|(?<![{$])\{#[^{}]*?#\}"
)
_EXPRESSION = re.compile(r"\{\{(?:-\s|\s*+[^\W\d][\w.]*+\s*+(?:[|\[(~+*]|-\}|if |or |- ))")
_SECTION = re.compile(r"\{\{~? *+[#^] *+([\w.]++).*?\{\{~? *+/ *+\1", re.DOTALL)
_RAW = re.compile(r"\{% raw %\}(?:(?!endraw).)*\{% endraw %\}", re.DOTALL)
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d{0,8}[1-9]|\.0)?")


class _Sandbox(SandboxedEnvironment):
    """Has nothing random, since a run must replay, and computes nothing while it compiles."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self) -> None:
        super().__init__(undefined=jinja2.StrictUndefined, extensions=["jinja2.ext.loopcontrols"])
        del self.filters["random"], self.globals["lipsum"]


_SANDBOX = _Sandbox()


@attrs.frozen
class Template:
    """A Jinja template. It can do without its `optional` variables, and tests its `conditions`.

    `terms` is all that it reads or computes with, which a candidate may not change.
    """

    compiled: jinja2.Template
    variables: tuple[str, ...]
    optional: frozenset[str]
    conditions: frozenset[str]
    terms: frozenset[str]


def joined(prompts: Iterable[str]) -> str:
    """Join prompts into a text that the functions here take apart again, to ask about them all."""
    return _SEPARATOR.join(prompts)


def parts_of(prompt: str) -> list[str]:
    return prompt.split(_SEPARATOR)


@functools.lru_cache(maxsize=256)
def is_jinja(text: str) -> bool:
    prose = _FENCED_CODE.sub("", text)
    return bool(_TAG.search(prose) or _EXPRESSION.search(prose))


def without_raw(text: str) -> str:
    return _RAW.sub("", text)


def literal(text: str) -> str:
    """Return a template that gives this text, unless it holds the word `endraw`."""
    has_marks = re.search(r"\{[{%#]", text) or variables_in(text)
    return f"{{% raw %}}{text}{{% endraw %}}" if has_marks else text


@functools.lru_cache(maxsize=256)
def template_of(text: str) -> Template:
    """Parse a text as Jinja, or raise `ConfigError`."""
    try:
        tree = _SANDBOX.parse(text)
        free, compiled = jinja2.meta.find_undeclared_variables(tree), _SANDBOX.from_string(text)
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise ConfigError(f"{line}{str(error).rstrip('.')}") from None
    names = list(tree.find_all(nodes.Name))
    # One that is set only in a branch looks undeclared. Where it is missing, rendering says so.
    optional = {each.name for each in names if each.ctx != "load"}
    uses = tree.find_all((nodes.Filter, nodes.Test))
    optional |= _names(x.node for x in uses if x.name in ("default", "d", "defined", "undefined"))
    conditions = _names(x.test for x in tree.find_all(nodes.If))
    conditions |= _names(x.test for x in tree.find_all(nodes.CondExpr))
    for operator in tree.find_all((nodes.And, nodes.Or, nodes.Not)):
        conditions |= _names(operator.iter_child_nodes())
    terms = {*free, *(each.name for each in names if each.name in _SANDBOX.globals)}
    terms |= {f".{each.attr}" for each in tree.find_all(nodes.Getattr)}
    keys = (each.arg for each in tree.find_all(nodes.Getitem))
    terms |= {f".{key.value}" for key in keys if isinstance(key, nodes.Const)}
    terms |= {x.operator for x in tree.find_all(nodes.BinExpr)} & _SANDBOX.intercepted_binops
    variables = tuple(dict.fromkeys(each.name for each in names if each.name in free))
    return Template(compiled, variables, *map(frozenset, (optional, conditions, terms)))


def _names(found: Iterable[nodes.Node | None]) -> set[str]:
    return {each.name for each in found if isinstance(each, nodes.Name)}


@functools.lru_cache(maxsize=16)
def templates_in(prompt: str) -> tuple[Template, ...]:
    """Return the parts of a prompt that are Jinja, and refuse one that cannot be rendered."""
    parts = [text for text in parts_of(prompt) if not _RAW.fullmatch(text)]
    for text in parts:
        if section := _SECTION.search(_FENCED_CODE.sub("", without_raw(text))):
            raise ConfigError(
                f"The prompt has a Mustache or Handlebars section, {{{{#{section[1]}}}}}, which "
                "cannot be rendered. Write it in Jinja, as in {% if NAME %}...{% endif %}."
            )
    try:
        return tuple(template_of(text) for text in parts if is_jinja(text))
    except ConfigError as error:
        raise ConfigError(
            f"The prompt has Jinja's tags, but is no valid template ({error}). Correct it, or put "
            "what is plain text between {% raw %} and {% endraw %}."
        ) from None


def needed(prompt: str) -> list[str]:
    """Return the names of a prompt's variables. Of Jinja's `user.name`, that is `user`."""
    plain = (name for x in parts_of(prompt) if not is_jinja(x) for name in variables_in(x))
    own = (name for template in templates_in(prompt) for name in template.variables)
    return list(dict.fromkeys([*plain, *own]))


def opening(text: str) -> int:
    """Return where the paragraph with the first variable or tag begins, outside any fence.

    A heading, or a line that ends in a colon, belongs to the paragraph after it.
    """
    marks = (found.start() for found in re.finditer(r"\{[{%#]|\{[^\W\d][\w.-]*\}", text))
    ends = re.finditer(r"(?m)^[^#\n].*(?<!:)\n\n+", text[: next(marks, 0)])
    return max((x.end() for x in ends if not text.count("```", 0, x.end()) % 2), default=0)


def typed_values(prompt: str, cells: Mapping[str, object], *, are_text: bool) -> dict[str, Any]:
    """Return the cells that a Jinja prompt reads, as the values that a program would pass.

    In a file whose cells `are_text`, such as a CSV, `false` must not count as true.
    """
    templates = templates_in(prompt)

    def typed(name: str, cell: object) -> object:
        if not are_text:
            return cell
        if _NUMBER.fullmatch(text := as_text(cell)):
            return float(text) if "." in text else int(text)
        is_condition = any(name in each.conditions for each in templates)
        if text.lower() in ("true", "false", *(["no", "n"] if is_condition else [])):
            return text.lower() == "true"
        return as_structure(text)

    return {name: as_plain(typed(name, cells[name])) for name in needed(prompt) if name in cells}


def rendered(text: str, texts: Mapping[str, str], values: Mapping[str, Any]) -> str:
    """Render Jinja with the `values`, or fill plain text with the `texts`.

    Raises `ConfigError` if a template fails on these values.
    """
    if not is_jinja(text):
        return fill(text, texts)
    template = template_of(text)
    used = {name: values[name] for name in template.variables if name in values}
    try:
        return template.compiled.render(copy.deepcopy(used))  # a template may append to a list
    except Exception as error:
        raise ConfigError(f"the prompt's template cannot be rendered: {error}") from None
