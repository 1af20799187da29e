"""Defines the shapes that the models are asked to reply in, and reads their replies."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from flashevolve._util.reasoning import without_reasoning
from flashevolve.adapters.ace.edits import Edit, Tag
from flashevolve.adapters.ace.playbook import Bullet, Playbook, as_bullet_text, section_called
from flashevolve.backend import Reply
from flashevolve.metrics.json_replies import object_schema, read_object
from flashevolve.values import Json

ID = re.compile(r"\b[A-Za-z]+-\d+\b")

_TEXT = {"type": "string"}
_LOOSE_ID = re.compile(r"([a-z]+)[-_ ]?(\d{1,9})")
_KINDS = ["ADD", "UPDATE", "MERGE", "DELETE"]
_SENTENCE = re.compile(r"[^\W\d].{15,}?[^\d\s][.!](?=\s|$)|[^\W\d].{15,}?\d[.!](?=\s+[A-Z]|$)")
_CUT_OFF = "it was cut off; raise the model's max_tokens (--reflection-reply-tokens)"


def _list_of(item: Json) -> Json:
    return {"type": "array", "items": item}


_OPERATIONS = _list_of(
    object_schema(type={**_TEXT, "enum": _KINDS}, ids=_list_of(_TEXT), section=_TEXT, content=_TEXT)
)
_VERDICTS = object_schema(id=_TEXT, tag={**_TEXT, "enum": ["helpful", "harmful", "neutral"]})

# The fields of each role's reply, after its explanation.
ANSWER = {"bullet_ids": _list_of(_TEXT), "final_answer": _TEXT}
REFLECTION = {
    **dict.fromkeys(["mistake", "cause", "method", "lesson"], _TEXT),
    "bullet_tags": _list_of(_VERDICTS),
}
CURATION = {"operations": _OPERATIONS}
REPAIR = {"withdraw": _list_of({"type": "integer"}), "operations": _OPERATIONS}

MERGE_SCHEMA = object_schema(content=_TEXT)


class Unusable(Exception):
    """A reply cannot be used. The message says what is wrong with it."""


class Reader:
    """Reads each role's reply."""

    # Some models refuse a request for their "reasoning", as an attempt to extract it.
    _explanation = "explanation"

    def schema(self, fields: Json) -> Json:
        return object_schema(**{self._explanation: _TEXT}, **fields)

    def answer(self, reply: Reply, *, as_json: bool = False) -> tuple[str, str, list[str]]:
        """Return the explanation, the answer and the ids cited. Plain text is all answer."""
        found = self._object(reply.text, "final_answer")
        if found is None:
            text = self._spoken(reply).strip()
            return "", text, ID.findall(text)
        explanation = as_text(found.get("explanation") or found.get("reasoning"))
        # An explanation may name a bullet only to say that it does not apply.
        listed = as_list(found.get("bullet_ids", ID.findall(explanation)))
        ids = [*map(bare_id, listed), *ID.findall(as_text(listed))]
        answer = found["final_answer"]
        if isinstance(answer, dict) or (as_json and isinstance(answer, list)):
            answer = json.dumps(answer, ensure_ascii=False)
        return explanation, as_text(answer), [*dict.fromkeys(ids)]

    def reflection(self, reply: Reply, cited: Sequence[Bullet]) -> tuple[str, list[Tag]]:
        """Return a review's whole text, and its verdicts on the cited bullets."""
        text = self._said(reply)
        given = (self._object(text, "bullet_tags") or {}).get("bullet_tags")
        if isinstance(given, dict) and "tag" not in given:
            given = [{"id": id, "tag": tag} for id, tag in given.items()]
        verdicts = {
            self._standard_id(x.get("id") or x.get("bullet")): as_text(x.get("tag")).lower()
            for x in as_list(given)
            if isinstance(x, dict)
        }
        found = ((bullet.id, verdicts.get(self._standard_id(bullet.id))) for bullet in cited)
        return text, [
            (id, "helpful" if tag == "helpful" else "harmful")
            for id, tag in found
            if tag in ("helpful", "harmful")
        ]

    def sentence(self, reply: Reply) -> str:
        """Return a tiny model's first whole sentence, or nothing if it never finished one."""
        text = self._said(reply)
        if found := _SENTENCE.search(text):
            return found[0]
        return text if reply.finish == "stop" else ""

    def curation(self, reply: Reply, playbook: Playbook) -> list[Edit]:
        """Return the operations that make sense. It is unusable if it has some, and none does."""
        edits = self._edits(self._whole(reply, "operations"), playbook)
        if edits and not any(edits):
            raise Unusable(
                "none of its operations names a type with the content or ids that it needs"
            )
        return [edit for edit in edits if edit]

    def repair(self, reply: Reply, playbook: Playbook, stale: Sequence[Edit]) -> list[Edit]:
        """Return the edits that a wholly sound reply does not withdraw, and its new ones."""
        found = self._whole(reply, "withdraw")
        withdrawn = {as_text(number) for number in as_list(found["withdraw"])}
        numbered = {str(number): edit for number, edit in enumerate(stale, 1)}
        edits = self._edits(found, playbook)
        if not withdrawn <= set(numbered) or not all(edits):
            raise Unusable("it names an edit or a bullet that does not exist")
        return [*(edit for n, edit in numbered.items() if n not in withdrawn), *filter(None, edits)]

    def merged(self, reply: Reply) -> str:
        if text := as_bullet_text(as_text(self._whole(reply, "content")["content"])):
            return text
        raise Unusable("its content is empty")

    def _edits(self, found: Json, playbook: Playbook) -> list[Edit | None]:
        """Read the operations, less any that deletes only bullets that the model made up."""
        operations = as_list(found.get("operations"))
        edits = ((each, self._edit(each, playbook)) for each in operations)
        return [edit for each, edit in edits if edit or _kind(each) != "DELETE"]

    def _edit(self, operation: Any, playbook: Playbook) -> Edit | None:
        """Read one operation. New text for a bullet that does not exist is an addition."""
        if (kind := _kind(operation)) not in _KINDS:
            return None
        names = ("ids", "id", "bullet_id", "bullet_ids", "source_ids")
        ids = [id for name in names for id in as_list(operation.get(name)) if kind != "ADD"]
        named = list(filter(None, (self.bullet(id, playbook) for id in ids)))
        text = "" if kind == "DELETE" else as_bullet_text(as_text(operation.get("content")))
        if not (named if kind == "DELETE" else text):
            return None
        section = section_called(as_text(operation.get("section")), playbook.sections)
        seen = {bullet.id: bullet.text for bullet in named}
        return Edit(seen=seen, section=named[0].section if named else section, text=text)

    def bullet(self, id: object, playbook: Playbook) -> Bullet | None:
        """Find the bullet that a model means, though it wrote `ERR-2` for `err-00002`."""
        return playbook.get(bare_id(id)) or playbook.get(self._standard_id(id))

    def _standard_id(self, id: object) -> str:
        found = _LOOSE_ID.fullmatch(bare_id(id).lower())
        return f"{found[1]}-{int(found[2]):05}" if found else bare_id(id)

    def _said(self, reply: Reply) -> str:
        if text := self._spoken(reply).strip():
            return text
        raise Unusable(_CUT_OFF if reply.finish == "length" else reply.note or "it is empty")

    def _whole(self, reply: Reply, key: str) -> dict[str, Any]:
        if reply.finish == "length":
            raise Unusable(_CUT_OFF)
        if (found := self._object(self._said(reply), key)) is None:
            raise Unusable(f"it has no JSON object with {key!r}; for a tiny model, set compact")
        return found

    def _spoken(self, reply: Reply) -> str:
        return "" if reply.finish == "refusal" else without_reasoning(reply.text)

    def _object(self, text: str, key: str) -> dict[str, Any] | None:
        return read_object(text, key)


def bare_id(id: object) -> str:
    return as_text(id).strip("[] ")


def _kind(operation: Any) -> str:
    given = isinstance(operation, dict) and (operation.get("type") or operation.get("op"))
    return as_text(given or "").upper().replace("REMOVE", "DELETE")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(as_text, value))
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)
