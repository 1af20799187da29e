"""Decides what each column of a table is for: input, answer, options, images or a variable."""

import difflib
import itertools
import re
import statistics
from collections.abc import Callable, Sequence

import attrs

from flashevolve.errors import ConfigError
from flashevolve.rows.answers import Reading, choose_reading, option_columns, read_options
from flashevolve.rows.cells import ImageReader, as_structure, as_text, is_image_name
from flashevolve.rows.row import is_chat, role_of
from flashevolve.rows.table import (
    Table,
    belong_together,
    candidates,
    excerpt,
    find_column,
    is_answer_name,
    listing,
    name_key,
    named_like_answers,
    named_like_inputs,
    only,
)
from flashevolve.rows.variables import variables_in

_SAMPLE = 200  # rows that show what kind of cells a column has
_ASSERTION_NAME = re.compile(r"__expected\d*|assert", re.IGNORECASE)
_IGNORED_PROMPTFOO_NAME = re.compile(r"__(prefix|suffix|threshold|providerOutput|config.*)", re.I)


@attrs.frozen(kw_only=True)
class Wanted:
    """What the user said about the columns. An `answer` of "" means that there is none.

    `strict` refuses every variable that has no column. Otherwise a prompt in which none has one
    is taken as plain text.
    """

    inputs: Sequence[str] = ()
    answer: str | None = None
    prompt: str = ""
    strict: bool = False
    needs_answer: bool = True


@attrs.frozen(kw_only=True)
class Layout:
    """The columns that have each role. `answer` is the chat's own column if its last turn is."""

    inputs: tuple[str, ...] = ()
    answer: str = ""
    chat: str = ""
    images: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    reading: Reading | None = None
    assertions: tuple[str, ...] = ()
    variables: dict[str, str] = attrs.Factory(dict)
    warnings: tuple[str, ...] = ()

    @property
    def sent(self) -> tuple[str, ...]:
        """Return the columns that --input would name."""
        return tuple(filter(None, (self.chat, *self.inputs, *self.images)))

    @property
    def required(self) -> tuple[str, ...]:
        """Return the columns that every file of a run must have."""
        return tuple(filter(None, (*self.sent, self.answer, *self.variables.values())))


def choose_layout(table: Table, wanted: Wanted, images: ImageReader) -> Layout:
    """Resolve the columns that the user named, and guess the rest."""
    named = tuple(dict.fromkeys(find_column(table, name) for name in wanted.inputs))
    answer = wanted.answer and find_column(table, wanted.answer)
    layout = Layout(
        chat=_chat_column(table, named, answer),
        images=_image_columns(table, named, answer, images),
        assertions=_assertion_columns(table, answer),
    )
    variables = _variable_columns(table, wanted, layout)
    layout = attrs.evolve(layout, variables=variables, options=option_columns(table.columns))
    if answer in layout.options:
        layout = attrs.evolve(layout, options=())
    if layout.options and (found := _with_options(table, wanted, named, layout)):
        return found
    return _with_text_columns(table, wanted, named, attrs.evolve(layout, options=()))


def _with_options(
    table: Table, wanted: Wanted, named: Sequence[str], layout: Layout
) -> Layout | None:
    """Complete a layout for multiple choice, or return None if the file is something else."""
    listed = [read_options([r.cells.get(c) for c in layout.options]) for r in table.records]
    if 2 * sum(len(options) >= 2 for options in listed) <= len(listed):
        return None
    if named and set(named) <= set(layout.options) and not layout.variables:
        return None
    layout = _with_text_columns(table, wanted, named, layout)
    if not layout.answer:
        return layout
    answers = (as_text(record.cells.get(layout.answer)).strip() for record in table.records)
    questions = [pair for pair in zip(listed, answers, strict=True) if pair[1]]
    reading = choose_reading(table.source, questions)
    return attrs.evolve(layout, reading=reading) if reading else None


def _with_text_columns(
    table: Table, wanted: Wanted, named: Sequence[str], layout: Layout
) -> Layout:
    special = {layout.chat, *layout.images, *layout.options, *layout.assertions}
    special |= {name for name in table.columns if layout.assertions and name.startswith("__")}
    taken = special | set(layout.variables.values())
    inputs = tuple(name for name in named if name not in taken)
    free = [name for name in table.columns if name not in taken and name not in inputs]
    answer = _answer_column(table, wanted, layout, free, has_input=bool(named or layout.sent))
    if answer in named and answer != layout.chat:
        raise ConfigError(f"{answer!r} is both an input and the answer. Name two columns.")
    free = [name for name in free if name != answer]
    warnings = [
        f"{table.source}: promptfoo's column {name} is not used."
        for name in table.columns
        if _IGNORED_PROMPTFOO_NAME.fullmatch(name)
    ]
    if not named and not layout.chat:
        inputs = _guessed_inputs(table, layout, free)
        if not inputs and (unsent := candidates(free)):
            warnings.append(
                f"{table.source}: the model is not sent {listing(map(excerpt, unsent))}. To send "
                "a column, name it with --input, or as a variable in the prompt."
            )
    unused = candidates([name for name in free if name not in inputs])
    if unused and wanted.answer is None and not (answer or layout.assertions):
        warnings.append(
            f"{table.source}: replies are scored with no answer to compare them with. If one of "
            f"{listing(map(excerpt, unused))} holds it, name that column with --answer."
        )
    return attrs.evolve(layout, inputs=inputs, answer=answer, warnings=tuple(warnings))


def _answer_column(
    table: Table, wanted: Wanted, layout: Layout, free: Sequence[str], *, has_input: bool
) -> str:
    if wanted.answer is not None or layout.assertions:
        column = wanted.answer and find_column(table, wanted.answer)
        return "" if not column or column in layout.assertions else column
    if layout.chat:
        if ideal := [name for name in free if name_key(name) == "ideal"]:
            return ideal[0]
        if _mostly(table, layout.chat, _ends_with_a_reply):
            return layout.chat
    if usual := named_like_answers(free):
        return only(table, "answer", usual)
    # A column named like an input is the answer only when the user has ruled it out.
    inputs = [] if has_input else named_like_inputs(free)
    rest = candidates([name for name in free if name not in inputs])
    objects = [n for n in rest if "meta" not in n.lower() and _mostly(table, n, _is_an_object)]
    if len(objects) == 1 and len(free) + has_input + len(layout.variables) > 1:
        return objects[0]
    if not wanted.needs_answer:
        return ""
    return only(table, "answer", rest if has_input or inputs or layout.variables else [])


def _guessed_inputs(table: Table, layout: Layout, free: Sequence[str]) -> tuple[str, ...]:
    """Guess the input column. Beside variables or images, a row may well have none."""
    if usual := named_like_inputs(free):
        if belong_together(usual):
            return tuple(find_column(table, name) for name in usual)
        return (only(table, "input", usual),)
    if not (layout.variables or layout.images):
        return (only(table, "input", candidates(free)),)
    if not layout.variables or named_like_inputs(list(layout.variables.values())):
        return ()
    filled = sum(_usual_words(table, name) for name in set(layout.variables.values()))
    longer = [name for name in candidates(free) if _usual_words(table, name) > filled]
    return (longer[0],) if len(longer) == 1 else ()


def _variable_columns(table: Table, wanted: Wanted, layout: Layout) -> dict[str, str]:
    """Find each variable's column. The answer never fills one, since that would give it away."""
    answers = {*layout.assertions, wanted.answer and find_column(table, wanted.answer)}
    if wanted.answer is None and not layout.assertions:
        rest = candidates(table.columns)
        rest = [name for name in rest if name not in named_like_inputs(rest)]
        usual = named_like_answers(table.columns)
        if not usual and len(rest) == 1 and not layout.chat:  # it is the answer by elimination
            usual = rest
        spare = [name for name in usual if not _is_variable(name, wanted.prompt)]
        answers |= set(spare or (usual if wanted.needs_answer else []))
    keys = {name_key(name) for name in table.columns}
    found, missing = {}, []
    for name in variables_in(wanted.prompt):
        column = find_column(table, name) if name_key(name) in keys else None
        if column is None or column in answers:
            missing.append((name, column))
        else:
            found[name] = column
    for name, column in missing:
        others = [each for each in table.columns if each not in answers]
        near = difflib.get_close_matches(name, others, n=1, cutoff=0.8)
        if column and wanted.strict:
            raise ConfigError(
                f"The prompt's variable {{{name}}} would show the model the answer column, "
                f"{excerpt(column)}. {_as_plain_text(name)}"
            )
        if not column and (wanted.strict or _is_template([*found.values(), *near])):
            hint = f" Did you mean {excerpt(near[0])}?" if near else ""
            raise ConfigError(
                f"The prompt's variable {{{name}}} has no column in {table.source}.{hint} Its "
                f"columns are {listing(map(excerpt, table.columns))}. {_as_plain_text(name)}"
            )
    return found


def rubric_columns(table: Table, rubric: str) -> list[str]:
    """Return the columns that a judge's rubric names, and refuse a variable that has none."""
    known = {"input", "answer", *map(name_key, table.columns)}
    for name in variables_in(rubric):
        if name_key(name) not in known:
            raise ConfigError(
                f"The rubric's variable {{{name}}} has no column in {table.source}. Its columns "
                f"are {listing(map(excerpt, table.columns))}. {_as_plain_text(name)}"
            )
    return [column for column in table.columns if rubric and _is_variable(column, rubric)]


def _is_variable(column: str, prompt: str) -> bool:
    return name_key(column) in map(name_key, variables_in(prompt))


def _is_template(named: Sequence[str]) -> bool:
    """Say whether naming these columns marks a template. Plain prompts speak of "{question}"."""
    return len(named_like_inputs(named)) < len(named)


def _as_plain_text(name: str) -> str:
    return f"If the braces are plain text, write them with spaces: {{ {name} }}."


def _chat_column(table: Table, named: Sequence[str], answer: str | None) -> str:
    chats = [name for name in named or table.columns if _mostly(table, name, is_chat)]
    if len(chats) > 1:
        others = [name for name in chats if name != answer and not is_answer_name(name)]
        return only(table, "input", others)
    # A reply written as one turn, beside a question in plain text, is no conversation.
    return "".join(name for name in chats if named or not is_answer_name(name))


def _image_columns(
    table: Table, named: Sequence[str], answer: str | None, images: ImageReader
) -> tuple[str, ...]:
    def holds_images(name: str) -> bool:
        return _mostly(table, name, lambda x: images.holds_images(name, x, named=name in named))

    offered = (name for name in table.columns if not named or name in named or is_image_name(name))
    return tuple(name for name in offered if name != answer and holds_images(name))


def _assertion_columns(table: Table, answer: str | None) -> tuple[str, ...]:
    found = tuple(
        name
        for name in table.columns
        if _ASSERTION_NAME.fullmatch(name)
        and (name.startswith("_") or _mostly(table, name, lambda cell: isinstance(cell, list)))
    )
    return found if answer is None or answer in found else ()


def _ends_with_a_reply(cell: object) -> bool:
    turns = as_structure(cell)
    return isinstance(turns, list) and bool(turns) and role_of(turns[-1]) == "assistant"


def _is_an_object(cell: object) -> bool:
    return isinstance(as_structure(cell), dict)


def _mostly(table: Table, column: str, test: Callable[[object], bool]) -> bool:
    cells = (record.cells.get(column) for record in table.records)
    sample = list(itertools.islice((cell for cell in cells if cell not in (None, "")), _SAMPLE))
    return 2 * sum(map(test, sample)) > len(sample)


def _usual_words(table: Table, column: str) -> float:
    cells = (record.cells.get(column) for record in table.records[:_SAMPLE])
    return statistics.median(len(as_text(cell).split()) for cell in cells)
