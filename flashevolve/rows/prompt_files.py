"""Reads a file of messages or of tools as components, and writes a winner back into its file.

A text file is the one component `prompt`. Each message is a component named like
`message.2.user`, and each tool's description one named like `tool.get_order`. A winner is written
by replacing only the texts that changed, at their places in the file, so that comments, key order
and front matter stay as they were. Worked examples that are sent as turns become new messages.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
import yaml

from flashevolve.errors import ConfigError
from flashevolve.history.result_format import RunInfo
from flashevolve.rows import tools
from flashevolve.rows.cells import as_text
from flashevolve.rows.row import (
    ROLE_LINE,
    as_sent,
    examples_in,
    has_example_turns,
    messages_of,
    place_of_examples,
    turns_in,
)
from flashevolve.rows.table import excerpt
from flashevolve.values import Json, plain

_ROLES = ("system", "developer", "user", "assistant")
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_SPEAKS_OF_ROLES = re.compile(r"""(^|[-{\[,])\s*["']?(role|system)["']?\s*[:,]""", re.M | re.I)
_SPEAKS_OF_TOOLS = re.compile(r"""(parameters|input_?schema)["']?\s*:""", re.I)
_NAMES_A_PROMPT = re.compile(r"system|(system|user)?_?(prompt|template|message|instructions?)")
_NOT_IN_PROMPTY = re.compile(
    r"^[ \t#]*+(\{\{[^{}\n]*role[^{}\n]*\}\}|(function|tools?)|\w+\[.*\]):[ \t]*$|!\[.*\]\(.+\)",
    re.MULTILINE,
)
_SETTINGS = (
    "temperature", "max_tokens", "max_completion_tokens", "top_p", "top_k", "stop", "seed",
    "frequency_penalty", "presence_penalty", "response_format", "reasoning_effort", "tools",
    *tools.SETTINGS,
)  # fmt: skip
_OTHER_NAMES = {"max_output_tokens": "max_tokens", "stop_sequences": "stop"}


Prompt: TypeAlias = str | Mapping[str, str] | Sequence[Mapping[str, Any]]
"""A text, a candidate's components, or a list of messages."""

ExampleForm: TypeAlias = Literal["turns", "prompty", "text"]
"""How a prompt's file can hold worked examples. A .prompty file has turns, but no quoting."""


class _Place(NamedTuple):
    """Where a component's text is in its file, and how it is quoted there."""

    text: str
    start: int
    end: int
    style: Literal["bare", "json", "yaml"]


@attrs.frozen
class PromptFile:
    """The file that a seed came from: its name, and how it lays its text out.

    The winner is written with the same `start`, line ends and `end`, so that a diff shows only
    the words that changed. `source` has all that is between them, if that is messages or tools.
    """

    name: str
    start: str = ""
    newline: str = "\n"
    end: str = ""
    source: str = ""

    @property
    def contents(self) -> Contents:
        return contents_of(self.name, self.source)

    @property
    def is_jinja(self) -> bool:
        return self.name.lower().endswith((".j2", ".jinja", ".jinja2", ".prompty"))

    @property
    def example_form(self) -> ExampleForm:
        if self.name.lower().endswith(".prompty"):
            return "prompty"
        return "turns" if self.source and _list_of_messages(self.name, self.source) else "text"

    def holding(self, candidate: Mapping[str, str]) -> str:
        """Return the file's contents, with this candidate's texts in place of its own."""
        artifact = as_sent(candidate)
        if not self.source:
            body = "\n\n".join(text for x, text in artifact.items() if not tools.is_component(x))
            body = body.strip().replace("\r\n", "\n")
        else:
            body = self.source
            if has_example_turns(candidate) and turns_in(self.contents.components):
                roles = [role for each in examples_in(candidate) for role in each]
                body = _with_new_messages(self.name, body, roles, place_of_examples(candidate))
            places = _places(self.name, body)
            for name, place in sorted(places.items(), key=lambda pair: -pair[1].start):
                if artifact.get(name, place.text) != place.text:
                    body = self._replaced(body, name, place, artifact[name])
        return self.start + body.replace("\n", self.newline) + self.end

    @classmethod
    def in_notes(cls, notes: Json, *, of_tools: bool = False) -> PromptFile | None:
        """Return the file, if the run evolves the prompt itself and read it from one."""
        info = RunInfo.of(notes)
        fields = info.tools_file if of_tools else info.prompt_file
        return cls(**fields) if fields and info.format.noun == "prompt" else None

    def _replaced(self, body: str, name: str, place: _Place, text: str) -> str:
        """Write a text in the style of the old one, or in double quotes if that would change it."""
        before, old, after = body[: place.start], body[place.start : place.end], body[place.end :]
        if place.style == "bare":
            return before + text.strip() + after
        if place.style == "json":
            is_escaped = body.isascii() and "\\u" in body
            return before + json.dumps(text, ensure_ascii=is_escaped) + after
        ending = old[len(old.rstrip("\n")) :]
        for new in _in_yaml(text, old):
            try:
                if _places(self.name, written := before + new + ending + after)[name].text == text:
                    return written
            except (ConfigError, KeyError):
                continue
        quoted = yaml.safe_dump(text, default_style='"', allow_unicode=True, width=2**30)
        return before + quoted.rstrip("\n") + ending + after


def as_messages(candidate: Mapping[str, str]) -> str:
    """Return a candidate as a JSON file of messages."""
    return json.dumps(messages_of(candidate), indent=2, ensure_ascii=False) + "\n"


def breaks_prompty(text: str) -> bool:
    return bool(ROLE_LINE.search(text) or _NOT_IN_PROMPTY.search(text))


def _with_new_messages(name: str, source: str, roles: Sequence[str], place: int) -> str:
    """Add a message of each role after the first `place`, with a stand-in for its text."""
    messages = [x for key, x in _places(name, source).items() if not tools.is_component(key)]
    if name.lower().endswith(".prompty"):
        at = messages[place - 1].end
        return source[:at] + "".join(f"\n\n{role}:\nx" for role in roles) + source[at:]
    listed = _list_of_messages(name, source)
    items, start, end = listed.value, listed.start_mark.index, listed.end_mark.index
    index = place - (len(messages) - len(items))  # a key `system` may stand beside the list
    if listed.flow_style:
        new = [json.dumps({"role": role, "content": "x"}) for role in roles]
        gap = re.findall(r"\s*\Z", source[start : items[0].start_mark.index])[0] if items else ""
        joint = f",{gap or ' '}"
        if index:
            at, text = items[index - 1].end_mark.index, joint + joint.join(new)
        else:
            at, text = start + 1, gap + joint.join(new) + ("," if items else "")
        return source[:at] + text + source[at:]
    if index < len(items):
        dashes = re.finditer(r"(?m)^ *-", source[: items[index].start_mark.index])
        end = [*dashes][-1].start()
    at = source.find("\n", len(source[:end].rstrip())) + 1 or len(source)
    indent = " " * listed.start_mark.column
    lines = "".join(f"{indent}- role: {role}\n{indent}  content: x\n" for role in roles)
    return source[:at].removesuffix("\n") + "\n" + lines + source[at:]


def _in_yaml(text: str, old: str) -> Iterator[str]:
    if block := re.match(r"([|>])[-+\d]*(.*)\n(?:[ ]*\n)*( +)", old):
        style, comment, indent = block.groups()
        lines = text.removesuffix("\n")
        folded = re.sub(r"(?m)^(\S.*\n+)(?=\S)", "\\1\n", lines)  # one line end would be a space
        for mark, shown in ((style, folded if style == ">" else lines), ("|", lines)):
            indented = re.sub("(?m)^(?=.)", indent, shown)
            yield f"{mark}{'' if text.endswith(chr(10)) else '-'}{comment}\n{indented}"
    elif old.startswith("'") and "\n" not in text:
        yield "'" + text.replace("'", "''") + "'"
    elif not old.startswith('"') and "\n" not in text:
        yield text


class Contents(NamedTuple):
    """A file's components, and the fields that it sets in each request, such as `temperature`."""

    components: dict[str, str]
    settings: dict[str, Json]


def contents_of(name: str, source: str) -> Contents:
    """Read a file of messages or of tools. Any other has no components."""
    places = _places(name, source) if source else {}
    if name.lower().endswith(".prompty"):
        matter = _FRONT_MATTER.match(source)
        document = _loaded(name, matter[1]) if matter else None
    else:
        document = _loaded(name, source)
    is_tools = isinstance(document, list) and tools.is_tool_column("tools", [document])
    if is_tools or not places:  # tools may have no descriptions
        texts = {name: place.text for name, place in places.items()}
        return Contents(texts, {"tools": plain(document)} if is_tools else {})
    match document:
        case {"model": {"parameters": dict(given)} | {"options": dict(given)}}:
            settings = {_snake_case(key): value for key, value in given.items()}
        case {"modelParameters": dict(given)} | dict(given):
            settings = {_snake_case(key): value for key, value in given.items()}
            settings = {key: value for key, value in settings.items() if key in _SETTINGS}
        case _:
            settings = {}
    if isinstance(document, dict) and document.get("tools"):
        settings["tools"] = document["tools"]
    if reference := re.search(r"\$\{(env|file):[^}]*\}", str(settings)):
        raise ConfigError(f"{name}: {reference[0]} cannot be looked up. Write its value there.")
    return Contents({name: place.text for name, place in places.items()}, plain(settings))


def _snake_case(key: object) -> str:
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()
    return _OTHER_NAMES.get(name, name)


def as_components(prompt: Prompt) -> dict[str, str]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return dict(prompt) if isinstance(prompt, Mapping) else components_of(prompt)


def components_of(messages: Sequence[Mapping[str, object]], place: str = "") -> dict[str, str]:
    """Return a list of messages as a seed, in which each message is a component."""
    components = {}
    for number, message in enumerate(messages, 1):
        match message:
            case {"role": str(role), "content": str(text) | [{"text": str(text)}], **rest} if (
                role.lower() in _ROLES and not rest
            ):
                components[f"message.{number}.{role.lower()}"] = text
            case _:
                raise ConfigError(
                    f"{place or 'In the prompt'}, message {number}: "
                    f"{excerpt(as_text(message), 60)} cannot be sent. Give each just a `role` "
                    "(system, developer, user or assistant), and text as its `content`."
                )
    return components


def _places(name: str, source: str) -> dict[str, _Place]:
    if name.lower().endswith(".prompty"):
        return _in_prompty(name, source)
    if (document := _loaded(name, source)) is None:
        return {}
    is_json = not _is_yaml(name)
    root = _root(name, source)

    def place(text: str, node: yaml.Node) -> _Place:
        span = node.start_mark.index, node.end_mark.index
        if source[span[0]] in "&!":
            raise ConfigError(f"{name}: a text has an anchor or a tag. Write it out in each place.")
        return _Place(text, *span, "json" if is_json else "yaml")

    if isinstance(document, list):
        is_tools = tools.is_tool_column("tools", [document])
        is_chat = not is_tools and _SPEAKS_OF_ROLES.search(source)
        lists = (
            {"tools" if is_tools else "messages": (document, root)} if is_tools or is_chat else {}
        )
    else:
        keys = (key for key in ("messages", "tools") if isinstance(document.get(key), list))
        lists = {key: (document[key], _child(root, key)) for key in keys}
    roles = _roles_as_keys(name, document) if isinstance(document, dict) else []
    listed = [{"role": role, "content": document[role]} for role in roles]
    contents = [_child(root, role) for role in roles]
    if "messages" in lists:
        listed += lists["messages"][0]
        contents += [_child(node, "content") or node for node in lists["messages"][1].value]
    places = {}
    for (key, text), node in zip(components_of(listed, name).items(), contents, strict=True):
        is_parts = isinstance(node, yaml.SequenceNode)
        places[key] = place(text, _child(node.value[0], "text") if is_parts else node)
    if "tools" in lists and tools.is_tool_column("tools", lists["tools"][:1]):
        listed, nodes = lists["tools"]
        for tool, node in zip(tools.read_tools(name, listed), nodes.value, strict=True):
            function = tool["function"]
            found = _child(_child(node, "function") or node, "description")
            if found and (text := as_text(function.get("description"))):
                places[tools.component_of(function["name"])] = place(text, found)
    return places


def _root(name: str, source: str) -> Json:
    # JSON is YAML once its tabs and rare characters are blanked, which moves nothing.
    text = source if _is_yaml(name) else re.sub(r"[^\n -~]", " ", source)
    return yaml.compose(text, yaml.SafeLoader)


def _list_of_messages(name: str, source: str) -> Json:
    """Return the node that lists a file's messages, or None if they stand under other keys."""
    root = _root(name, source)
    found = _child(root, "messages") or root
    return found if isinstance(found, yaml.SequenceNode) else None


def _roles_as_keys(name: str, document: Mapping[Json, Json]) -> list[str]:
    """Return the keys that hold a message, and refuse any other that seems to hold a prompt."""
    has_list = isinstance(document.get("messages"), list)
    if not (has_list or name.lower().endswith((".json", ".yaml", ".yml"))):
        return []
    roles = ["system"] if has_list else ["system", "user"] if document.get("user") else []
    roles = roles if document.get("system") else []
    for key, value in document.items():
        is_prompt = isinstance(value, str) and _NAMES_A_PROMPT.fullmatch(_snake_case(str(key)))
        if is_prompt and value and key not in roles:
            raise ConfigError(
                f"{name}: cannot tell how `{key}` is sent. List the messages under `messages`, "
                "each with a `role` and a `content`. To send the whole file as text, name it .txt."
            )
    return roles


def _child(node: Json, key: str) -> Json:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return {name.value: value for name, value in pairs}.get(key)


def _is_yaml(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in (".yaml", ".yml", ".prompty")


def _loaded(name: str, source: str) -> Json:
    """Return the list or object in a file. Other text is None, unless it was meant to be one."""
    try:
        document = yaml.safe_load(source) if _is_yaml(name) else json.loads(source)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        is_meant = _is_yaml(name) or name.lower().endswith(".json")
        is_meant &= bool(_SPEAKS_OF_ROLES.search(source) or _SPEAKS_OF_TOOLS.search(source))
        if is_meant or name.lower().endswith(".prompty"):
            kind = "YAML" if _is_yaml(name) else "JSON"
            raise ConfigError(
                f"{name} is not valid {kind}: {' '.join(str(error).split())}"
            ) from None
        return None
    return document if isinstance(document, list | dict) else None


def _in_prompty(name: str, source: str) -> dict[str, _Place]:
    """Find the messages under a front matter. Text before the first role is the system's."""
    matter = _FRONT_MATTER.match(source)
    start = matter.end() if matter else 0
    if found := _NOT_IN_PROMPTY.search(source, start):
        raise ConfigError(
            f"{name}: {excerpt(found[0].strip())} cannot be sent. Keep to text, under lines that "
            "say system:, user: or assistant:. Earlier turns and images can come from the rows."
        )
    lines = list(ROLE_LINE.finditer(source, start))
    starts = [("system", start), *((line[1].lower(), line.end()) for line in lines)]
    places: dict[str, _Place] = {}
    for (role, first), last in zip(starts, [*(x.start() for x in lines), len(source)], strict=True):
        if text := source[first:last].strip():
            at = source.index(text, first)
            places[f"message.{len(places) + 1}.{role}"] = _Place(text, at, at + len(text), "bare")
    if not places:
        raise ConfigError(f"{name} has no message under its front matter. Write the prompt there.")
    return places
