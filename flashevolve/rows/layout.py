"""Decides what each column of a table is for: input, answer, options, images or a variable.

Exports and logs differ mostly in how they wrap a row, so none has a reader of its own. `opened`
gives each field of an envelope a column named by its path, such as `inputs.ticket` or
`request.messages`, and those columns are then guessed like any others. A guess that would leave
out a column of sentences is refused.
"""

import difflib
import itertools
import re
import shlex
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from flashevolve.errors import ConfigError
from flashevolve.rows import templates
from flashevolve.rows.answers import (
    Reading,
    choose_reading,
    count_words,
    label_key,
    option_columns,
    read_options,
)
from flashevolve.rows.cells import (
    ImageReader,
    as_structure,
    as_text,
    is_image_name,
    reply_in,
    steps_of,
    value_at,
)
from flashevolve.rows.row import is_chat, role_of
from flashevolve.rows.table import (
    REQUEST_NAME,
    Record,
    Table,
    belong_together,
    candidates,
    check_shape,
    columns_named,
    excerpt,
    field_name,
    find_column,
    is_answer_name,
    is_inside,
    is_produced_name,
    listing,
    name_key,
    named_like,
    named_like_answers,
    named_like_inputs,
    only,
)
from flashevolve.rows.tools import SETTINGS, is_tool_column
from flashevolve.rows.variables import variables_in

_SAMPLE = 200  # rows that show what kind of cells a column has
_ASSERTION_NAME = re.compile(r"__expected\d*|assert", re.IGNORECASE)
_IGNORED_PROMPTFOO_NAME = re.compile(r"__(prefix|suffix|threshold|providerOutput|config.*)", re.I)
_SYSTEM_NAME = re.compile("system ?(prompt|message|instruction)")
_SETTING_NAME = re.compile("temperature|top p|stop( sequences)?|response format|generationconfig")
_LOG_NAME = re.compile("meta(data.*)?|usage|scores|tags|error|model|method|url|max tokens|stream")
# These say why an answer is right, or what else was replied, so they are no part of the question.
_REMARK_NAME = re.compile("(explanation|rationale|reasoning|solution|note)s?|meta(data.*)?")
_TRACE_ID_NAME = re.compile("(trace|span|dataset|inner) ?id|datasetname")
# An export also holds steps that are no model calls, and items that were withdrawn.
_WANTED_KINDS = {
    "type": "GENERATION",
    "run_type": "llm",
    "span_attributes.type": "llm",
    "status": "ACTIVE",
}
_WORDS_IN_PROSE = 3


@attrs.frozen(kw_only=True)
class Wanted:
    """What the user said about the columns. An `answer` of "" means that there is none.

    `strict` refuses every variable that has no column. Otherwise a prompt in which none has one
    is taken as plain text. `others` are the columns that have a use, but not in the request.
    A prompt that `is_whole` has the user's message, so no input is guessed.
    """

    inputs: Sequence[str] = ()
    answer: str | None = None
    prompt: str = ""
    strict: bool = False
    is_whole: bool = False
    needs_answer: bool = True
    answer_is_json: bool = False
    others: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        """Return every name that may be a path."""
        return [*self.inputs, self.answer or "", *templates.needed(self.prompt), *self.others]


@attrs.frozen(kw_only=True)
class Layout:
    """The columns that have each role. `answer` is the chat's own column if its last turn is."""

    inputs: tuple[str, ...] = ()
    answer: str = ""
    chat: str = ""
    system: str = ""
    images: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    reading: Reading | None = None
    assertions: tuple[str, ...] = ()
    variables: dict[str, str] = attrs.Factory(dict)
    prompt: str = ""
    tools: str = ""
    tool_settings: dict[str, str] = attrs.Factory(dict)
    warnings: tuple[str, ...] = ()

    @property
    def sent(self) -> tuple[str, ...]:
        """Return the columns that --input would name."""
        return tuple(filter(None, (self.chat, *self.inputs, *self.images)))

    @property
    def required(self) -> tuple[str, ...]:
        """Return the columns that every file of a run must have."""
        return tuple(filter(None, (*self.sent, self.answer, *self.variables.values())))


def opened(table: Table, names: Iterable[str]) -> Table:
    """Give a column to each field of an envelope, and to each of `names` that is a path."""
    table = _model_calls(table)
    for column in table.columns:
        if REQUEST_NAME.fullmatch(name_key(column)):
            table = _with_columns(table, _fields_of(table, column))
    for column in filter(is_answer_name, table.columns if _request_fields(table.columns) else ()):
        fields = (
            {} if _mostly(table, column, lambda x: bool(reply_in(x))) else _fields_of(table, column)
        )
        # LangSmith wraps every answer in an object. One with several fields may well be JSON.
        named = any(is_answer_name(path.rpartition(".")[2]) for path in fields)
        if len(fields) == 1 or (column == "outputs" and named):
            table = _with_columns(table, fields)
    for name in names:
        first, *steps = steps_of(name)
        if steps and not columns_named(table, name) and columns_named(table, first):
            column = find_column(table, first)
            cells = [value_at(record.cells.get(column), steps) for record in table.records]
            table = _with_columns(table, {name: cells} if set(map(as_text, cells)) != {""} else {})
    return table


def _model_calls(table: Table) -> Table:
    for path, kind in _WANTED_KINDS.items() if named_like(_TRACE_ID_NAME, table.columns) else ():
        kept = [
            x
            for x in table.records
            if label_key(as_text(value_at(x.cells, steps_of(path)))) == kind.lower()
        ]
        if 0 < len(kept) < len(table.records):
            warning = (
                f"{table.source}: left out {len(table.records) - len(kept):,} of "
                f"{len(table.records):,} rows, whose {path} is not {kind}."
            )
            return attrs.evolve(table, records=kept, warnings=(*table.warnings, warning))
    return table


def _fields_of(table: Table, column: str) -> dict[str, list[object]]:
    """Return the cells of each field of a column's objects by its path, through inner envelopes."""
    if not _mostly(table, column, _is_an_object):
        return {}
    cells = [as_structure(record.cells.get(column)) for record in table.records]
    keys = dict.fromkeys(key for cell in cells if isinstance(cell, dict) for key in cell)
    if _mostly(table, column, lambda cell: is_chat([as_structure(cell)])):  # a lone turn
        return {f"{column}.turn": [[cell] for cell in cells]}
    check_shape(table.source, len(cells), len(table.columns) + len(keys))
    fields: dict[str, list[object]] = {}
    for key in keys:
        # Where the objects have one field, a row may well give its value alone.
        values = [
            x.get(key) if isinstance(x, dict) else None if keys.keys() - {key} else x for x in cells
        ]
        if key == "args":  # as Langfuse logs a function's one argument
            values = [value_at(x, ["0"]) if _is_a_list_of_one(x) else x for x in values]
        fields[path := f"{column}.{key}"] = values
        if REQUEST_NAME.fullmatch(name_key(str(key))):
            fields |= _fields_of(_with_columns(table, {path: values}), path)
    return fields


def _with_columns(table: Table, columns: dict[str, list[object]]) -> Table:
    if not (new := {name: cells for name, cells in columns.items() if name not in table.columns}):
        return table
    records = [
        Record(record.position, record.cells | {name: cells[n] for name, cells in new.items()})
        for n, record in enumerate(table.records)
    ]
    return attrs.evolve(table, columns=(*table.columns, *new), records=records)


def choose_layout(table: Table, wanted: Wanted, images: ImageReader) -> Layout:
    """Resolve the columns that the user named, and guess the rest."""
    named = tuple(dict.fromkeys(find_column(table, name) for name in wanted.inputs))
    answer = wanted.answer and find_column(table, wanted.answer)
    chat = _chat_column(table, named, answer)
    named = tuple(chat if is_inside(chat, name) else name for name in named)
    layout = Layout(
        chat="" if _is_variable(chat, wanted.prompt) and wanted.is_whole else chat,
        prompt=wanted.prompt,
        system=_system_column(table, chat, (*named, answer, *templates.needed(wanted.prompt))),
        images=_image_columns(table, named, answer, images),
        assertions=_assertion_columns(table, answer),
    )
    variables = _variable_columns(table, wanted, layout)
    layout = attrs.evolve(layout, variables=variables, options=option_columns(table.columns))
    layout = _with_tools(table, layout, named)
    if answer in layout.options:
        layout = attrs.evolve(layout, options=())
    if layout.options and (found := _with_options(table, wanted, named, layout)):
        return found
    return _with_text_columns(table, wanted, named, attrs.evolve(layout, options=()))


def _with_tools(table: Table, layout: Layout, named: Sequence[str]) -> Layout:
    """Find the tools, unless the prompt or the input is to have them as text."""
    free = [name for name in table.columns if name not in (*named, *layout.variables.values())]
    found = [x for x in free if is_tool_column(x, (each.cells.get(x) for each in table.records))]
    settings = {key: name for name in free if (key := name.rpartition(".")[2]) in SETTINGS}
    return attrs.evolve(layout, tools="".join(found[:1]), tool_settings=settings)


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
    special = {layout.chat, layout.system, *layout.images, *layout.options, *layout.assertions}
    special |= {name for name in table.columns if layout.assertions and name.startswith("__")}
    special |= {layout.tools, *layout.tool_settings.values()}
    taken = special | set(layout.variables.values())
    inputs = tuple(name for name in named if name not in taken)
    free = _free_columns(table, wanted, {*taken, *inputs})
    answer = _answer_column(table, wanted, layout, free, has_input=bool(named or layout.sent))
    for name in (*named, *layout.variables.values()):
        if name != layout.chat and (
            answer == name or is_inside(answer, name) or is_inside(name, answer)
        ):
            raise ConfigError(f"{name!r} is both an input and the answer. Name two columns.")
    free = [name for name in free if name != answer and not is_inside(name, answer)]
    if not (named or layout.chat or (wanted.is_whole and layout.variables)):
        inputs = _guessed_inputs(table, layout, free)
    layout = attrs.evolve(layout, inputs=inputs, answer=answer)
    unused = candidates([name for name in free if name not in inputs])
    return attrs.evolve(layout, warnings=tuple(_cautions(table, wanted, layout, unused)))


def _free_columns(table: Table, wanted: Wanted, taken: set[str]) -> list[str]:
    """Return the columns to guess among: those that hold anything, and fields for envelopes."""
    paths = [name for name in table.columns if "." in name]
    whole = taken | set(filter(is_answer_name, table.columns if wanted.answer_is_json else ()))
    free = [
        name
        for name in table.columns
        if name not in taken
        and not any(is_inside(name, column) for column in whole)
        and (name in whole or not any(is_inside(path, name) for path in paths))
    ]
    empty: tuple[object, ...] = (None, "", [], {})
    filled = [x for x in free if any(each.cells.get(x) not in empty for each in table.records)]
    # An empty column yields only to another with a usual name, as `expected` does to `output`.
    for usual in (named_like_answers, named_like_inputs):
        filled += [] if usual(filled) else usual(free)
    return filled


def _cautions(table: Table, wanted: Wanted, layout: Layout, unused: list[str]) -> Iterator[str]:
    """Yield what the user should know of the columns with no role, or ask about them."""
    for name in filter(_IGNORED_PROMPTFOO_NAME.fullmatch, table.columns):
        yield f"{table.source}: promptfoo's column {name} is not used."
    settings = (
        named_like(_SETTING_NAME, unused) if layout.chat or _is_a_request(table.columns) else []
    )
    if settings:
        yield (
            f"{table.source}: the rows' {listing(settings)} will not be sent. To match production, "
            "give --temperature, --schema or --extra-body."
        )
    used = {column for name in wanted.others for column in columns_named(table, name)}
    unused = [x for x in unused if x not in {*used, *settings}]
    # A tracing service's own columns are no news, unless they hold sentences.
    is_export = bool(named_like(_TRACE_ID_NAME, table.columns) or _request_fields([layout.chat]))
    own = [x for x in unused if is_export and not (_request_fields([x]) or named_like_inputs([x]))]
    prose = [x for x in unused if _mostly(table, x, _is_prose)]
    unused = [x for x in unused if x in prose or not (x in own or named_like(_LOG_NAME, [x]))]
    if unused and wanted.answer is None and not (layout.answer or layout.assertions):
        yield (
            f"{table.source}: replies are scored with no answer to compare them with. If one of "
            f"{listing(map(excerpt, unused))} holds it, name that column with --answer."
        )
    if wanted.inputs:
        return
    replies = [
        x for x in unused if is_produced_name(x) and x not in named_like_answers([x, layout.answer])
    ]
    replies += [x for x in unused if _mostly(table, x, _is_only_a_reply)]
    unsent = [
        x
        for x in unused
        if not (x in replies or (x in prose and _is_repeated(table, x, layout.required)))
    ]
    remarks = {*own, *named_like(_REMARK_NAME, unsent)}
    if prose := [x for x in unsent if x in prose and x not in remarks]:
        sent = layout.sent or tuple(layout.variables.values())
        raise ConfigError(
            f"{table.source}: cannot tell whether the model needs {listing(map(excerpt, prose))}. "
            f"To send it, give {_as_flags([*prose, *sent])}. To leave it out, give "
            f"{_as_flags(sent)}."
        )
    if unsent:
        yield (
            f"{table.source}: the model is not sent {listing(map(excerpt, unsent))}. To send "
            "a column, name it with --input, or as a variable in the prompt."
        )


def _as_flags(inputs: Iterable[str]) -> str:
    return shlex.join(part for name in inputs for part in ("--input", name))


def _is_repeated(table: Table, column: str, others: Sequence[str]) -> bool:
    """Say whether a column only repeats text that other columns have."""
    for record in table.records[:_SAMPLE]:
        known = "\n".join(text for name in others for text in _texts(record.cells.get(name)))
        if not all(text in known for text in _texts(record.cells.get(column))):
            return False
    return True


def _is_prose(cell: object) -> bool:
    return any(count_words(text) >= _WORDS_IN_PROSE for text in _texts(cell))


def _texts(cell: object) -> list[str]:
    value = as_structure(cell)
    items = list(value.values()) if isinstance(value, dict) else value
    if isinstance(items, list):
        return [text for item in items for text in _texts(item)]
    return [as_text(value).strip()]


def _request_fields(columns: Iterable[str]) -> list[str]:
    return [x for x in columns if field_name(x) != x and not x.startswith("output_")]


def _is_a_request(columns: Iterable[str]) -> bool:
    """Say whether the columns are those of a call to a provider, which has a model and settings."""
    names = {name_key(field_name(name)) for name in columns}
    return "model" in names and not names.isdisjoint({"input", "prompt"})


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
    inputs += _request_fields(free)
    rest = [x for x in candidates(free) if x not in inputs and not named_like(_LOG_NAME, [x])]
    objects = [name for name in rest if _mostly(table, name, _is_an_object)]
    if len(objects) == 1 and len(free) + has_input + len(layout.variables) > 1:
        return objects[0]
    if not wanted.needs_answer:
        return ""
    return only(table, "answer", rest if has_input or inputs or layout.variables else [])


def _guessed_inputs(table: Table, layout: Layout, free: Sequence[str]) -> tuple[str, ...]:
    """Guess the input column. Beside variables or images, a row may well have none."""
    fields = _request_fields(candidates(free))
    # An envelope is sent whole, unless it also holds settings or the answer.
    is_mixed = _is_a_request(fields) or any(is_answer_name(field_name(x)) for x in fields)
    if (
        fields
        and not (layout.variables or is_mixed)
        and set(named_like_inputs(free)) <= set(fields)
    ):
        return tuple(fields)
    if usual := named_like_inputs(free):
        if belong_together(usual):
            return tuple(find_column(table, name) for name in usual)
        return (only(table, "input", usual),)
    if not (layout.variables or layout.images):
        rest = [name for name in candidates(free) if not name.lower().startswith("meta")]
        return (only(table, "input", rest),)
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
    found, missing = {}, []
    jinja = templates.templates_in(wanted.prompt)
    strict = wanted.strict or wanted.is_whole or bool(jinja)
    optional = {name for template in jinja for name in template.optional}
    for name in templates.needed(wanted.prompt):
        column = find_column(table, name) if columns_named(table, name) else None
        if column is None or column in answers:
            missing.append((name, column))
        else:
            found[name] = column
    for name, column in missing:
        others = [each for each in table.columns if each not in answers]
        near = difflib.get_close_matches(name, others, n=1, cutoff=0.8)
        if column and strict:
            raise ConfigError(
                f"The prompt's variable {{{name}}} would show the model the answer column, "
                f"{excerpt(column)}. {_as_plain_text(name)}"
            )
        if (
            not column
            and name not in optional
            and (strict or _is_template([*found.values(), *near]))
        ):
            hint = f" Did you mean {excerpt(near[0])}?" if near else ""
            raise ConfigError(
                f"The prompt's variable {{{name}}} has no column in {table.source}.{hint} Its "
                f"columns are {listing(map(excerpt, table.columns))}. {_as_plain_text(name)}"
            )
    for text in filter(templates.is_jinja, templates.parts_of(wanted.prompt)):
        for name in re.findall(r"(?<!\{)\{(\w+)\}", templates.without_raw(text)):
            if name in table.columns and name in variables_in(text):
                raise ConfigError(
                    f"The prompt is a Jinja template, in which {{{name}}} would not be filled. "
                    f"Write {{{{ {name} }}}}. {_as_plain_text(name)}"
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
    return name_key(column) in map(name_key, templates.needed(prompt))


def _is_template(named: Sequence[str]) -> bool:
    """Say whether naming these columns marks a template. Plain prompts speak of "{question}"."""
    return len(named_like_inputs(named)) < len(named)


def _as_plain_text(name: str) -> str:
    return f"If the braces are plain text, write them with spaces: {{ {name} }}."


def _chat_column(table: Table, named: Sequence[str], answer: str | None) -> str:
    inner = [x for x in table.columns if any(is_inside(x, name) for name in named)]
    chats = [name for name in [*named, *inner] or table.columns if _mostly(table, name, is_chat)]
    chats = [name for name in chats if named or not _mostly(table, name, _is_only_a_reply)]
    if len(chats) > 1:
        others = [name for name in chats if name != answer and not named_like_answers([name])]
        return only(table, "input", others)
    # A reply written as one turn, beside a question in plain text, is no conversation.
    return "".join(name for name in chats if named or not named_like_answers([name]))


def _system_column(table: Table, chat: str, taken: Sequence[str | None]) -> str:
    """Find the system turn. `system` and `instructions` count only in a call to a provider."""
    rest = [name for name in table.columns if name not in taken]
    found = named_like(_SYSTEM_NAME, rest)
    if chat or _is_a_request(rest):
        found += named_like(re.compile("system|instructions"), rest)
    return "".join(found[:1])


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


def _is_only_a_reply(cell: object) -> bool:
    return _is_a_list_of_one(cell) and _ends_with_a_reply(cell)


def _is_a_list_of_one(cell: object) -> bool:
    return isinstance(items := as_structure(cell), list) and len(items) == 1


def _is_an_object(cell: object) -> bool:
    return isinstance(as_structure(cell), dict)


def _mostly(table: Table, column: str, test: Callable[[object], bool]) -> bool:
    cells = (record.cells.get(column) for record in table.records)
    sample = list(itertools.islice((cell for cell in cells if cell not in (None, "")), _SAMPLE))
    return 2 * sum(map(test, sample)) > len(sample)


def _usual_words(table: Table, column: str) -> float:
    cells = (record.cells.get(column) for record in table.records[:_SAMPLE])
    return statistics.median(len(as_text(cell).split()) for cell in cells)
