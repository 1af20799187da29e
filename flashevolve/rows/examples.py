"""Turns a table's records into the rows that a run works on."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from flashevolve.errors import ConfigError
from flashevolve.rows import templates, tools
from flashevolve.rows.answers import read_options, written
from flashevolve.rows.cells import (
    ImageReader,
    annotated,
    as_plain,
    as_structure,
    as_text,
    loaded,
    reply_in,
    value_at,
)
from flashevolve.rows.layout import Layout
from flashevolve.rows.row import (
    Row,
    images_of,
    is_chat,
    labelled_lines,
    listed_turns,
    read_turns,
    turns_of,
)
from flashevolve.rows.table import (
    Record,
    Table,
    columns_named,
    excerpt,
    field_name,
    find_column,
    listing,
    name_key,
)
from flashevolve.rows.variables import variables_in

_WITH_AN_ARGUMENT = ("f1", "recall", "precision", "grade")
_IMAGE_IN_A_PROMPT = "[the attached image]"
_HAS_ONLY_TEXT = re.compile(r"\.(csv|tsv|tab|txt|xls[xm])\b", re.IGNORECASE)


@attrs.frozen
class MetricName:
    """Says which metric will score some rows, since that decides what the rows keep.

    `text` is a built-in metric's name, or empty if the answers are to choose one. For the user's
    `own` function it is the reference to it, if there is one.
    """

    text: str = ""
    own: bool = False

    @classmethod
    def parse(cls, given: str | MetricName | None) -> MetricName:
        """Read the value of --metric: a built-in name, `module:function` or `file.py:function`."""
        if isinstance(given, MetricName):
            return given
        if given and ":" in given:
            head = given.partition(":")[0]  # as in f1:fraud, unless the user has a module so named
            is_ours = head in _WITH_AN_ARGUMENT and not Path(f"{head}.py").exists()
            return cls(given, own=not is_ours or importlib.util.find_spec(head) is not None)
        return cls((given or "").strip().lower())


@attrs.frozen
class Example:
    """A row, with where it came from. Rows with one `key` would give each other's answer away."""

    row: Row
    position: str
    key: str
    usable: bool


@attrs.frozen
class Examples:
    """One file's rows. `usable` lacks those with no input or no answer."""

    source: str
    every: list[Example]
    usable: list[Example]
    warnings: tuple[str, ...]


@attrs.frozen(kw_only=True)
class RowMaker:
    """Makes rows from the tables of one run, which all have one layout.

    `also_as_columns` go under "columns" even if they are the input or the answer. `offered` are
    tools for every row, in place of its own. `is_jinja` says that the prompt is, even with no tags.
    """

    layout: Layout
    metric: MetricName = MetricName()
    also_as_columns: Collection[str] = ()
    needs_answer: bool = True
    offered: Sequence[Any] = ()
    is_jinja: bool = False

    def examples(self, table: Table, images: ImageReader) -> Examples:
        table = _respelled(table, self.layout, self.also_as_columns)
        every = [self._example(table, record, images) for record in table.records]
        usable = [example for example in every if example.usable]
        if not usable:
            names = " and ".join(map(repr, dict.fromkeys(self.layout.required)))
            raise ConfigError(f"{table.source}: no row has a value in {names}. Fill them in.")
        return Examples(table.source, every, usable, (*table.warnings, *_oddities(table, every)))

    def _example(self, table: Table, record: Record, images: ImageReader) -> Example:
        layout, cells, place = self.layout, record.cells, f"{table.source}, {record.position}"
        labels = [field_name(name) if "." in name else name for name in layout.inputs]
        if len(set(labels)) < len(labels):
            labels = list(layout.inputs)
        if layout.assertions:
            cells = cells | {
                name: loaded(place, cell, images.folder)
                for name, cell in cells.items()
                if name not in (*layout.images, *layout.assertions)
            }
        texts = {x: as_text(cells.get(name)) for x, name in zip(labels, layout.inputs, strict=True)}
        text = "".join(texts.values()) if len(texts) == 1 else labelled_lines(texts)
        row: Row = {"input": text, "answer": "", "additional_context": {}}
        offered = list(self.offered) or tools.read_tools(place, cells.get(layout.tools))
        if layout.chat:
            row |= self._conversation(place, cells, images, offered, before=text)
        if system := as_structure(cells.get(layout.system)):
            turn = {"role": "system", "content": value_at(system, ["parts"]) or system}
            row["turns"] = [*read_turns(place, [turn], images), *row.get("turns", ())]
        attached = [url for name in layout.images for url in images.urls(place, cells.get(name))]
        if attached:
            row["images"] = [*row.get("images", ()), *attached]
        said = [row["input"]] if layout.chat else list(texts.values())
        if layout.variables:
            row["variables"] = {
                name: _IMAGE_IN_A_PROMPT if column in layout.images else as_text(cells.get(column))
                for name, column in layout.variables.items()
            }
            unique = set(layout.variables.values()) - {*layout.images, *layout.options}
            said += [as_text(cells.get(column)) for column in unique]
        has_input = any(map(str.strip, said)) or bool(images_of(row))
        if layout.answer and layout.answer != layout.chat:
            row |= self._answer(place, cells.get(layout.answer), images)
        if offered or layout.tools:
            row |= self._with_tools(place, cells, offered, row)
        if layout.assertions:
            load = functools.partial(loaded, place, folder=images.folder)
            row |= _assertions([cells.get(name) for name in layout.assertions], cells, load)
        if layout.options:
            row |= self._question(place, cells, row)
        if layout.variables and not (layout.inputs or layout.chat or row["input"]):
            row |= {"input": labelled_lines(row["variables"]), "template": True}
        used = {*layout.sent, layout.answer, layout.tools} - set(self.also_as_columns)
        if others := [name for name in table.columns if name not in used]:
            row["columns"] = {name: as_plain(cells.get(name)) for name in others}
        expected = self.needs_answer and bool(layout.answer or layout.assertions)
        usable = has_input and (bool(row["answer"]) or not expected)
        if usable and (templates.templates_in(layout.prompt) or self.is_jinja):
            row["values"] = self._values(place, cells, bool(_HAS_ONLY_TEXT.search(table.source)))
        return Example(row, record.position, row_key(row, said), usable)

    def _values(self, place: str, cells: Mapping[str, object], are_text: bool) -> Row:
        """Return what a row gives the prompt's templates, and refuse it if one fails on that."""
        layout = self.layout
        named = {
            name: _IMAGE_IN_A_PROMPT if column in layout.images else cells.get(column)
            for name, column in layout.variables.items()
            if are_text or column in cells
        }
        values = templates.typed_values(layout.prompt, named, are_text=are_text)
        try:
            for text in templates.parts_of(layout.prompt):
                templates.rendered(text, {}, values)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}.") from None
        return values

    def _with_tools(
        self, place: str, cells: Mapping[str, object], offered: Sequence[Any], row: Row
    ) -> Row:
        layout, calls = self.layout, row.get("calls", [])
        if layout.answer != layout.chat:
            cell = cells.get(layout.answer)
            calls = tools.read_calls(place, reply_in(cell) or cell, offered)
            if not calls and self.metric in (MetricName(), MetricName("calls")):
                tools.refuse_unread_call(place, row["answer"], offered)
        changes: Row = {"tools": offered, "calls": calls}
        if calls or as_structure(cells.get(layout.answer)) == []:
            changes["answer"] = tools.written(calls)
        given = ((key, as_text(cells.get(name))) for key, name in layout.tool_settings.items())
        if settings := {key: tools.read_setting(text) for key, text in given if text}:
            changes["tool_settings"] = settings
        return changes

    def _conversation(
        self,
        place: str,
        cells: Mapping[str, object],
        images: ImageReader,
        offered: Sequence[Any],
        *,
        before: str,
    ) -> Row:
        layout, answer, calls = self.layout, "", []
        turns = read_turns(place, cells.get(layout.chat), images)
        given = listed_turns(place, cells.get(layout.chat))
        for turn, sent in zip(
            turns, tools.tool_turns(place, given if offered else []), strict=False
        ):
            turn |= {"tool_turns": sent} if sent else {}
        if layout.answer == layout.chat:
            if self.metric in (MetricName(), MetricName("calls")):
                turns = _up_to_the_last_call(turns)
            calls = tools.read_calls(place, given[len(turns) - 1 : len(turns)], offered)
        replies = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        ends_with_a_reply = replies[-1:] == [len(turns) - 1]
        if layout.answer == layout.chat and replies:
            turns, answer = turns[: replies[-1]], turns[replies[-1]]["content"].strip()
        elif ends_with_a_reply and name_key(layout.answer) in ("", "ideal"):
            turns.pop()
        elif ends_with_a_reply:  # the answer is about the conversation, and not its next turn
            whole = {"turns": turns, "input": ""}
            text = "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
            turns = [{"role": "user", "content": text, "images": images_of(whole)}]
        last = turns.pop() if turns else {"content": ""}
        text = "\n\n".join(filter(None, [before, last["content"]]))
        optional = {"turns": turns, "images": last.get("images"), "calls": calls}
        optional["tool_turns"] = last.get("tool_turns")
        return {"input": text, "answer": answer, **{k: v for k, v in optional.items() if v}}

    def _answer(self, place: str, cell: object, images: ImageReader) -> Row:
        cell = reply_in(cell) or annotated(cell)
        typed = as_text(cell).strip()
        if is_chat(cell):
            if not (self.offered or self.layout.tools):  # refuses a call of a tool
                tools.read_calls(place, listed_turns(place, cell)[-1:], [])
            return {"answer": read_turns(place, cell, images)[-1]["content"].strip()}
        if (answers := _alternatives(as_structure(cell))) is None:
            return {"answer": typed}
        if self.metric.own or self.metric.text in ("json", "list", "set"):
            return {"answer": typed, "answers": answers}
        return {"answer": "".join(answers[:1]), **({"answers": answers} if answers[1:] else {})}

    def _question(self, place: str, cells: Mapping[str, object], row: Row) -> Row:
        layout = self.layout
        options = read_options([cells.get(name) for name in layout.options])
        changes: Row = {"options": options}
        if not set(layout.options) <= set(layout.variables.values()):
            changes["input"] = f"{row['input']}\n\n{written(options)}".strip()
        if layout.reading and row["answer"]:
            letter = layout.reading(options, row["answer"])
            if letter is None:
                raise ConfigError(
                    f"{place}: the answer {excerpt(row['answer'])} is none of the row's options "
                    f"({listing(options)}). Correct it, or fill in the option."
                )
            if not self.metric.own and self.metric.text in ("", "choice", "judge"):
                changes["answer"] = letter
        return changes


def _up_to_the_last_call(turns: list[Row]) -> list[Row]:
    """Leave out what follows the last call of a tool, unless the user has spoken since."""
    for index, turn in reversed(list(enumerate(turns))):
        if turn["role"] == "assistant" and "tool_turns" in turn:
            return turns[: index + 1]
        if turn["role"] == "user" and "tool_turns" not in turn:
            break
    return turns


def shared_system_turn(examples: Examples) -> str:
    """Return the system turn with which every row opens, if there is one."""
    texts = list(dict.fromkeys(_system_turn(example.row) for example in examples.usable))
    return texts[0] if len(set(map(_plain, texts))) == 1 else ""


def drop_system_turn(row: Row, text: str) -> None:
    """Take from a row the system turn that has become the seed."""
    if text and _plain(_system_turn(row)) == _plain(text):
        del row["turns"][0]
        if not row["turns"]:
            del row["turns"]


def with_columns(row: Row, kept: Collection[str]) -> Row:
    """Copy a row without the other columns that nothing reads, so that they are never logged."""
    columns = {name: value for name, value in row.get("columns", {}).items() if name in kept}
    rest = {key: value for key, value in row.items() if key != "columns"}
    return {**rest, "columns": columns} if columns else rest


def _system_turn(row: Row) -> str:
    match row.get("turns"):
        case [{"role": "system", "content": str(text)}, *_]:
            return text.strip()
    return ""


def _alternatives(value: object) -> list[str] | None:
    """Return the texts in a list of answers, or in the objects of SQuAD and TriviaQA."""
    match value:
        case {"text": list(texts), "answer_start": _}:
            value = texts
        case {"value": str(first), "aliases": list(texts)}:
            value = [first, *texts]
        case [{"text": _, "answer_start": _}, *_]:
            value = [each.get("text") for each in value if isinstance(each, dict)]
    if not isinstance(value, list) or any(isinstance(each, dict | list) for each in value):
        return None
    return list(filter(None, (as_text(each).strip() for each in value)))


def _assertions(
    written: list[Any], cells: Mapping[str, object], load: Callable[[object], object]
) -> Row:
    """Return a row's assertions in the notation of promptfoo's CSV files.

    Beside them go the columns that they name, and the other keys of those that were objects.
    """
    listed = (each for cell in written for each in (cell if isinstance(cell, list) else [cell]))
    texts, settings = [], []
    for each in listed:
        if isinstance(each, dict) and "type" in each:
            value = as_text(load(each.get("value")))
            texts.append(f"{each['type']}: {value}".removesuffix(": "))
            settings.append({key: as_plain(x) for key, x in each.items() if key != "value"})
        elif text := as_text(each).strip():
            kind, _, value = map(str.strip, text.partition(":"))
            is_file = value.startswith("file://")
            texts.append(f"{kind}: {load(value)}" if is_file else text)
            settings.append({})
    row: Row = {"answer": "; ".join(texts), "assertions": texts}
    if any(settings):
        row["assertion_settings"] = settings
    if named := [name for name in variables_in(row["answer"]) if name in cells]:
        row["assertion_variables"] = {name: as_text(cells[name]) for name in named}
    return row


def row_key(row: Row, texts: list[str]) -> str:
    """Digest what a row asks, whichever columns hold it and whatever its system turn is."""
    earlier = [turn["content"] for turn in turns_of(row) if turn["role"] != "system"]
    parts = [*texts, *earlier, *row.get("options", {}).values()]
    alike = sorted(filter(None, (_plain(part).casefold() for part in parts)))
    return hashlib.blake2b(json.dumps([alike, images_of(row)]).encode(), digest_size=16).hexdigest()


def _plain(text: str) -> str:
    """Drop the differences of spacing and Unicode form that nobody means."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _respelled(table: Table, layout: Layout, more: Collection[str]) -> Table:
    """Give a second file's columns the names that they have in the first."""
    optional = [layout.system, *layout.options[2:], *layout.assertions[1:]]
    needed = [*layout.required, *more, *layout.options[:2], *layout.assertions[:1]]
    wanted = [*needed, *(name for name in optional if columns_named(table, name))]
    names = {found: name for name in wanted if (found := find_column(table, name)) != name}
    if not names:
        return table
    records = [
        Record(record.position, {names.get(key, key): cell for key, cell in record.cells.items()})
        for record in table.records
    ]
    return attrs.evolve(
        table, columns=tuple(names.get(c, c) for c in table.columns), records=records
    )


def _oddities(table: Table, examples: list[Example]) -> Iterator[str]:
    if skipped := [example.position for example in examples if not example.usable]:
        yield (
            f"{table.source}: left out {len(skipped):,} of {len(examples):,} rows "
            f"for an empty input or answer ({listing(skipped, most=5)})."
        )
    last = examples[-1]
    if last.usable and name_key(last.row["input"][:100]).rstrip(":") in {"total", "grand total"}:
        yield (
            f"{table.source}, {last.position}: this looks like a total, "
            "but is used as an example. Delete it if it is not one."
        )
