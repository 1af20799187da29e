"""Defines the row that a run works on, and the messages that put it to a model.

A row is plain JSON, and always has text under `input` and `answer`. It may also have:

- `answers`: texts, any of which is right.
- `options`: a question's options by letter. They are already written into `input`.
- `turns`: the chat turns before `input`, each with a `role`, `content` and perhaps `images`.
- `images`: URLs or data URLs that go with `input`.
- `variables`: the text of each of the prompt's variables.
- `values`: the same with their structure and types, if the prompt is a Jinja template.
- `tools` and `tool_settings`: the tools on offer, and fields such as `tool_choice`. `calls` are
  those that a reply should make. A turn or an input that calls a tool, or gives its result, is told
  in words, and has under `tool_turns` the messages that are sent in its place.
- `template`: true if `input` only lists the variables, so that the prompt is the whole request.
- `assertions`: checks on the reply, in promptfoo's notation. `assertion_settings` has each one's
  other keys, such as its weight, and `assertion_variables` the columns that they name.
- `columns`: the file's other columns, as far as a metric may read them.

Rows from Python may use these keys for other things, so each reader checks the shape.

A candidate may have worked examples, in the component `EXAMPLES`. Each line of it is a JSON object:
`user` and `assistant` for an example that is sent as two turns, `input` and `answer` for one that
ends the prompt's text, or `question` and `answer` for one that goes before the prompt's own
question. `as_sent` puts them in place, both for a request and for the winner's file, so the two
cannot differ.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flashevolve._util.text import count
from flashevolve.backend import Message
from flashevolve.errors import ConfigError
from flashevolve.rows import templates, tools
from flashevolve.rows.cells import ImageReader, as_structure, as_text
from flashevolve.rows.table import excerpt, is_answer_name
from flashevolve.values import Json

Row = dict[str, Any]

ROLE_LINE = re.compile(r"^[ \t#]*+(system|developer|user|assistant) *+:[ \t]*+$", re.M | re.I)
"""The line that begins a message in a .prompty file."""

EXAMPLES = "worked examples"
AS_TURNS = ("user", "assistant")
AT_THE_END = ("input", "answer")
BEFORE_THE_QUESTION = ("question", "answer")

_MESSAGE = re.compile(r"message\.(\d+)\.(system|developer|user|assistant)")
_OWN_KEYS = {
    "input",
    "additional_context",
    "columns",
    "options",
    "turns",
    "images",
    "assertions",
    "assertion_settings",
    "assertion_variables",
}


def accepted_answers(row: Mapping[str, Any]) -> list[str]:
    """Return the answers that count as right. The first is the one to show."""
    answer = row["answer"]
    given = [*(answer if isinstance(answer, list) else [answer]), *texts_under(row, "answers")]
    return list(dict.fromkeys(map(str, given)))


def texts_under(row: Mapping[str, Any], key: str) -> list[str]:
    """Return the list of texts under a key, or none if it holds anything else."""
    found = row.get(key)
    return found if isinstance(found, list) and all(isinstance(x, str) for x in found) else []


def turns_of(row: Mapping[str, Any]) -> list[Row]:
    """Return the chat turns that come before a row's input."""
    found = row.get("turns")
    if not isinstance(found, list):
        return []
    return [t for t in found if isinstance(t, dict) and t.keys() >= {"role", "content"}]


def images_of(row: Mapping[str, Any]) -> list[str]:
    """Return all of a row's images, those of its earlier turns first."""
    return [url for each in (*turns_of(row), row) for url in own_images(each)]


def own_images(turn: Mapping[str, Any]) -> list[str]:
    """Return the images that go with one turn, or with a row's input."""
    return [url for url in texts_under(turn, "images") if url.startswith(("data:image/", "http"))]


def variable_values(row: Mapping[str, Any]) -> dict[str, str]:
    """Return what may fill a prompt's variables. A row from Python offers its own keys."""
    if isinstance(found := row.get("variables"), Mapping):
        return {name: as_text(value) for name, value in found.items()}
    return {
        key: as_text(value)
        for key, value in row.items()
        if isinstance(key, str) and key not in _OWN_KEYS and not is_answer_name(key)
    }


def labelled_lines(parts: Mapping[str, str]) -> str:
    """Write several texts as `name: text` lines, without the empty ones."""
    return "\n".join(f"{name}: {text}" for name, text in parts.items() if text.strip())


def shown_input(row: Mapping[str, Any]) -> str:
    """Write all that a row gives the task model as one text, with a placeholder for images."""
    variables = row.get("variables")
    listed = isinstance(variables, Mapping) and row.get("template") is not True
    parts = [labelled_lines(variable_values(row)) if listed else ""]
    if turns := turns_of(row):
        parts += [f"{turn['role']}: {turn['content']}" for turn in turns]
    parts.append(f"user: {row['input']}" if turns else row["input"])
    if images := len(images_of(row)):
        parts.append(f"[{count(images, 'image')}]")
    return "\n\n".join(filter(None, parts))


# Conversations, as OpenAI, Anthropic and ShareGPT files write them


_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "customer"], "user"),
    **dict.fromkeys(["assistant", "gpt", "ai", "model", "bot", "agent"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation"], "tool"),
}
_MEDIA = ("input_audio", "file", "input_file", "document", "image", "fileData", "inlineData")


def is_chat(cell: object) -> bool:
    """Say whether a cell is a list of chat turns."""
    match as_structure(cell):
        case [dict() as turn, *_] | [[dict() as turn, *_], *_]:
            keys = _fields(turn).keys()
            return keys >= {"role", "content"} or keys >= {"from", "value"}
    return False


def role_of(turn: object) -> str | None:
    """Return the role of a turn as a file has it, or None if no model knows that role."""
    fields = _fields(turn)
    return _ROLES.get(as_text(fields.get("role", fields.get("from"))).strip().lower())


def read_turns(place: str, cell: object, images: ImageReader) -> list[Row]:
    """Return a conversation as system, user and assistant turns. Plain text is one user turn."""
    if isinstance(as_structure(cell), list):
        return [_turn(place, each, images) for each in listed_turns(place, cell)]
    if (text := as_text(cell).strip()).startswith("[{"):
        raise ConfigError(f"{place}: the list of turns is not valid JSON. Correct it there.")
    return [{"role": "user", "content": text}] if text else []


def listed_turns(place: str, cell: object) -> list[object]:
    """Return a conversation's turns as the file has them. BFCL puts them in one more list."""
    match as_structure(cell):
        case [list(turns)]:
            return turns
        case [list(), *_]:
            raise ConfigError(
                f"{place}: this conversation has several rounds, whose tools would have to be "
                "run. Give each round a row, with the turns that came before it."
            )
        case list(turns):
            return turns
    return []


def _turn(place: str, given: object, images: ImageReader) -> Row:
    turn = _fields(given)
    if (role := role_of(given)) is None:
        raise ConfigError(
            f"{place}: the turn {excerpt(as_text(given), 60)} has no role that a model knows. "
            'Write each as {"role": "system", "user" or "assistant", "content": "..."}.'
        )
    content = turn.get("content", turn.get("value"))
    texts, urls = [], []
    for part in content if isinstance(content, list) else [content]:
        if image := _image_in(part):
            urls += images.urls(place, image)
        else:
            texts.append(_text_of(place, part))
    # A server refuses tool turns unless it is given the tools, so they are told in words.
    texts += [f"[Called a tool: {as_text(call)}]" for call in turn.get("tool_calls") or ()]
    text = "\n".join(filter(None, texts))
    if role == "tool":
        role, text = "user", f"[The tool answered: {text}]"
    return {"role": role, "content": text, **({"images": urls} if urls else {})}


def _fields(turn: Json) -> dict[str, Any]:
    """Return a turn's fields, under the usual names if it is LangChain's or Gemini's."""
    match turn:
        case {"lc": _, "id": [*_, str(kind)], "kwargs": dict(inner)}:
            return {"role": kind.removesuffix("Chunk").removesuffix("Message"), **inner}
        case {"type": str(role), "data": dict(inner)} | ({"type": str(role)} as inner) if (
            role in _ROLES and "content" in inner
        ):
            return {"role": role, **inner}
        case {"role": _, "parts": parts}:
            return {**turn, "content": parts}
    return {str(k).strip().lower(): v for k, v in turn.items()} if isinstance(turn, dict) else {}


def _image_in(part: object) -> Any:
    match part:
        case {"image_url": {"url": str(url)} | str(url)}:
            return url
        case {"type": "image", "source": {"data": str(url)} | {"url": str(url)}}:
            return url
        case {"type": "image", "image": image}:
            return image
    return None


def _text_of(place: str, part: object) -> str:
    match part:
        case {"type": "thinking" | "redacted_thinking" | "reasoning"} | {"thought": True}:
            return ""
        case {"text": str(text)} | {"type": "text", "content": str(text)}:
            return as_text(text)
        case dict() if kinds := [x for x in _MEDIA if x in part or x == part.get("type")]:
            raise ConfigError(
                f"{place}: a turn holds a part of type {kinds[0]!r}, which cannot be sent. "
                "Keep text, and images that have a URL or data."
            )
    return as_text(part)


# Requests


def turns_in(artifact: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the role and the text of each component that is named like `message.2.user`."""
    found = filter(None, map(_MESSAGE.fullmatch, artifact))
    return [(x[2], artifact[x[0]]) for x in sorted(found, key=lambda name: int(name[1]))]


def prompt_of(artifact: Mapping[str, str]) -> str:
    """Return all of a candidate that a row fills in: its messages, or its joined components."""
    if turns := turns_in(artifact):
        return templates.joined(text for _, text in turns)
    own = without_examples(artifact)
    return "\n\n".join(text for name, text in own.items() if not tools.is_component(name))


def without_examples(artifact: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in artifact.items() if name != EXAMPLES}


def examples_in(artifact: Mapping[str, str]) -> list[dict[str, str]]:
    """Return a candidate's worked examples, or raise `ConfigError` if they are misshapen."""
    try:
        found = [json.loads(line) for line in artifact.get(EXAMPLES, "").split("\n") if line]
        shapes = {tuple(key for key in each if isinstance(each[key], str)) for each in found}
    except (ValueError, TypeError, IndexError):
        shapes = {()}
    if shapes not in (set(), {AS_TURNS}, {AT_THE_END}, {BEFORE_THE_QUESTION}):
        raise ConfigError(
            f"each line of the component {EXAMPLES!r} must be a JSON object with the texts `user` "
            "and `assistant`, or each with `input` or `question`, and `answer`"
        )
    return found


def has_example_turns(artifact: Mapping[str, str]) -> bool:
    return any(tuple(each) == AS_TURNS for each in examples_in(artifact))


def own_turns(artifact: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return a candidate's messages without its examples. A plain prompt is the system's."""
    return turns_in(artifact) or [("system", prompt_of(artifact))]


def place_of_examples(artifact: Mapping[str, str]) -> int:
    """Count the messages that come before the examples: those up to the first with variables."""
    turns = own_turns(artifact)
    return next((n for n, (_, text) in enumerate(turns) if templates.needed(text)), len(turns))


def holder_of_examples(artifact: Mapping[str, str]) -> tuple[str, str]:
    """Return the name and the text of the component that takes examples as text."""
    names = sorted((int(x[1]), x[0]) for x in map(_MESSAGE.fullmatch, artifact) if x)
    return (names[0][1], artifact[names[0][1]]) if names else ("prompt", prompt_of(artifact))


def as_sent(artifact: Mapping[str, str]) -> Mapping[str, str]:
    """Return a candidate with its worked examples in place, as messages or in its text."""
    if not (examples := examples_in(artifact)):
        return without_examples(artifact)
    described = {name: text for name, text in artifact.items() if tools.is_component(name)}
    if tuple(examples[0]) == AS_TURNS:
        turns, place = own_turns(artifact), place_of_examples(artifact)
        turns[place:place] = [(x, templates.literal(each[x])) for each in examples for x in each]
        return _as_components(turns) | described
    name, text = holder_of_examples(artifact)
    shown = ("Input: {}\nAnswer: {}".format(*each.values()) for each in examples)
    block = "\n\n".join(["<examples>", *map(templates.literal, shown), "</examples>"])
    at = templates.opening(text) if tuple(examples[0]) == BEFORE_THE_QUESTION else len(text)
    whole = "\n\n".join(filter(None, [text[:at].strip(), block, text[at:].strip()]))
    if not turns_in(artifact):
        return {name: whole, **described}
    return without_examples(artifact) | {name: whole + text[len(text.rstrip()) :]}


def messages_of(candidate: Mapping[str, str]) -> list[dict[str, str]]:
    """Return a candidate as a list of messages, with its worked examples, for a prompt's file."""
    return [{"role": role, "content": text} for role, text in own_turns(as_sent(candidate))]


def _as_components(turns: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {f"message.{n}.{role}": text for n, (role, text) in enumerate(turns, 1)}


def together(artifacts: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return one candidate that needs from a row all that any of these needs."""
    return _as_components(turn for each in artifacts for turn in own_turns(each))


def is_whole_request(artifact: Mapping[str, str]) -> bool:
    """Say whether a candidate has a user's message with variables, and so needs no other input."""
    return any(role == "user" and templates.needed(text) for role, text in turns_in(artifact))


def messages(candidate: str | Mapping[str, str], row: Json) -> list[Message]:
    """Return a row's request: the candidate's filled messages, then the row's own turns.

    A candidate that is no list of messages is the system turn. If its variables hold all that the
    row has, it is the user's message.
    """
    artifact = {"prompt": candidate} if isinstance(candidate, str) else as_sent(candidate)
    prompt, text = prompt_of(artifact), row["input"]
    if row.get("template") is True:
        used = templates.needed(prompt)
        text = labelled_lines({k: v for k, v in variable_values(row).items() if k not in used})
    if turns := turns_in(artifact):
        own: list[Json] = [{"role": role, "content": filled(each, row)} for role, each in turns]
        if row.get("template") is not True or (text and not is_whole_request(artifact)):
            return [*own, *chat(None, row, text)]
        last = next((each for each in reversed(own) if each["role"] == "user"), own[-1])
        last["content"] = with_images(last["content"], own_images(row))
        return own
    if row.get("template") is True and not text:
        return chat(None, row, filled(prompt, row))
    return chat(filled(prompt, row) if prompt or not tools.tools_of(row) else None, row, text)


def chat(system: str | None, row: Json, text: str) -> list[Message]:
    """Return a system turn, the row's earlier turns, and `text` with the row's images.

    The row's own system turns join the first, since many servers take only one.
    """
    turns = turns_of(row)
    systems = [] if system is None else [system]
    systems += [turn["content"] for turn in turns if turn["role"] == "system"]
    found: list[Message] = [{"role": "system", "content": "\n\n".join(systems)}] if systems else []
    for turn in (*turns, {**row, "role": "user", "content": text}):
        content = with_images(turn["content"], own_images(turn))
        if turn["role"] != "system":
            found += turn.get("tool_turns") or [{"role": turn["role"], "content": content}]
    return found


def filled(text: str, row: Json) -> str:
    """Return a prompt rendered for a row, or raise `ConfigError` if its template fails there."""
    if "{" not in text:
        return text
    texts = variable_values(row)
    if "variables" in row:
        if "values" in row and not templates.is_jinja(text):  # as Jinja would write them
            texts |= {name: str(value) for name, value in row["values"].items()}
            text = text.removesuffix("\n")
        return templates.rendered(text, texts, row.get("values", row["variables"]))
    values = {name: row[name] for name in (*texts, "input")}
    # A plain prompt may speak of "{input}", so a row from Python fills it only beside others.
    if texts.keys() & set(templates.needed(text)):
        texts["input"] = row["input"]
    return templates.rendered(text, texts, values)


def fenced(text: str, language: str = "") -> str:
    """Put a text in a code fence that nothing in it can close."""
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}{language}\n{text}\n{fence}"


def with_images(text: str, images: Sequence[str]) -> Any:
    """Return a message's content: plain text, or content parts if there are images."""
    if not images:
        return text
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    return [{"type": "text", "text": text}, *parts] if text else parts
