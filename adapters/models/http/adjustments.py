"""Changes a request that a server rejects until it is served, and remembers what that took.

Thinking that cannot be turned off becomes Claude's `between_tools`, and then the effort `low`.
Thinking that cannot be turned on becomes a budget of half the reply's limit. Last, no switch is
sent. A schema loses OpenAI's `strict`, and last goes into the prompt as text.
"""

import abc
import json
import re
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

import attrs

from flashevolve._util.diagnostics import announce, announce_unused
from flashevolve.backend import Message, Reply, Request
from flashevolve.errors import ModelError
from flashevolve.models.failures import UNUSED_SETTINGS, Failure, descriptions
from flashevolve.models.model import limited_to, merged

SAMPLING = ("temperature", "top_p", "top_k")
UNSUPPORTED = "unsupported|not support|deprecated|not permitted|unrecognized|only be set to 1"
_REJECTS = {
    "temperature": re.compile(rf"(?s)(?=.*temperature)(?=.*({UNSUPPORTED}))"),
    "thinking": re.compile("thinking|reasoning|chat_template_kwargs"),
    "bulk": re.compile("priority"),
    "schema": re.compile("schema|response_format|output_config|grammar|structured.output|guided"),
}
_CACHE_MARKS = re.compile("cache_control|prompt_cache|prompt caching|cachepoint")
_DEFAULTS: dict[str, Any] = {field.name: field.default for field in attrs.fields(Request)}
_FOR_ONE_SCHEMA = {"schema", "loose_schema"}
_FOR_ONE_REQUEST = {*_FOR_ONE_SCHEMA, "max_tokens", "no_room_to_think"}
_SCHEMAS_TO_TRY = 3  # one schema may be at fault; after so many, the server is
_USAGE = [each.name for each in attrs.fields(Reply) if each.name.endswith("_tokens")]

BROKE_THE_SCHEMA = "the reply did not keep to the schema, and was discarded"
"""The note of a reply that its server disowns, which is asked for again."""


class AdjustingBackend(abc.ABC):
    """Sends a rejected request again with one adjustment more, for as long as one may help.

    An adjustment that is named for a field of `Request` leaves that field out. A subclass carries
    out the others as it writes the body. `flashevolve.models.failures` describes them all.
    """

    takes_tools = True

    def __init__(self, name: str, extra_body: dict[str, Any]) -> None:
        self.name, self._extra_body = name, extra_body
        self._learned: set[str] = set()
        self._by_schema: dict[str, Set[str]] = {}
        self._discarded: tuple[Reply, ...] = ()
        self._said: set[str] = set()

    async def complete(self, request: Request) -> Reply:
        request = self._translated(request)
        made = self._learned | self._foreseen(request)
        if self._by_schema:
            made.update(self._by_schema.get(json.dumps(request.schema), ()))
        while True:
            sent = adjusted(request, made)
            if isinstance(outcome := await self._exchange_until_whole(sent, made), Reply):
                break
            may_help = outcome.status in (400, 404, 422, 500, 501) and not outcome.missing_header
            adjustment = self._adjustment(sent, made, outcome) if may_help else None
            if adjustment is None or adjustment in made:
                raise self._error(sent, outcome)
            made.add(adjustment)
        if outcome.tool_calls and request.tools:
            outcome = attrs.evolve(outcome, note="")
        elif outcome.tool_calls:  # of a tool in the extra fields, where text was wanted
            outcome = attrs.evolve(outcome, tool_calls=())
        if not made:
            return outcome
        self._remember(request, made)
        return attrs.evolve(outcome, adjustments=tuple(sorted(made)))

    async def _exchange_until_whole(self, request: Request, made: Set[str]) -> Reply | Failure:
        """Send the request, and once more if the reply breaks its schema.

        A discarded reply is paid for, so its tokens are added to those of the next that is kept.
        """
        for is_last in (False, True):
            outcome = await self._exchange(request, made)
            if isinstance(outcome, Failure):
                return outcome
            if outcome.note == BROKE_THE_SCHEMA and not (is_last and request.schema is None):
                self._discarded += (outcome,)
                continue
            if not self._discarded:
                return outcome
            paid, self._discarded = (outcome, *self._discarded), ()
            usage: Any = {name: sum(getattr(each, name) for each in paid) for name in _USAGE}
            return attrs.evolve(outcome, **usage)
        return Failure(400, BROKE_THE_SCHEMA)

    @abc.abstractmethod
    async def _exchange(self, request: Request, made: Set[str]) -> Reply | Failure:
        """Send the request once, with the adjustments in `made`."""

    @abc.abstractmethod
    def _error(self, request: Request, failure: Failure) -> ModelError:
        """Return the error to raise for a failure that no adjustment can cure."""

    def _translated(self, request: Request) -> Request:
        """Return the request with all its extra fields, under the names that the server knows."""
        extra = limited_to(request.max_tokens, request.extra or {})
        return attrs.evolve(request, extra=merged(extra, self._extra_body))

    def _foreseen(self, request: Request) -> set[str]:
        """Return the adjustments that the request is known to need before it is sent."""
        return set()

    def _adjustment(self, request: Request, made: Set[str], failure: Failure) -> str | None:
        """Return the adjustment to try next, if any."""
        if failure.refusal_cause:
            return None
        if failure.mentions(_CACHE_MARKS):
            return "cache_marks"
        for field, pattern in _REJECTS.items():
            if getattr(request, field) is not _DEFAULTS[field] and failure.mentions(pattern):
                return field
        # Servers have many words for a schema that they cannot use.
        return "schema" if request.schema is not None and failure.status < 500 else None

    def _remember(self, request: Request, made: Set[str]) -> None:
        self._learned |= made - _FOR_ONE_REQUEST
        if made & _FOR_ONE_SCHEMA and "schema" not in self._learned | self._foreseen(request):
            self._by_schema[json.dumps(request.schema)] = made & _FOR_ONE_SCHEMA
            if sum("schema" in each for each in self._by_schema.values()) >= _SCHEMAS_TO_TRY:
                self._learned.add("schema")
        for name, description in descriptions(made).items():
            self._say_once(description, unused=name in UNUSED_SETTINGS)

    def _say_once(self, news: str, *, unused: bool = False) -> None:
        if news not in self._said:
            self._said.add(news)
            (announce_unused if unused else announce)(f"{self.name} {news}")


def adjusted(request: Request, made: Collection[str]) -> Request:
    """Return the request without the fields, and the extra fields, that the adjustments name."""
    if not made:
        return request
    extra = request.extra or {}
    kept = {k: v for k, v in extra.items() if k not in made or k not in SAMPLING}
    fields = {name: _DEFAULTS[name] for name in made if name in _DEFAULTS}
    if "schema" in made and request.schema is not None:
        fields["messages"] = _with_schema(request.messages, request.schema)
    return attrs.evolve(request, **fields, extra=kept)


def _with_schema(messages: Sequence[Message], schema: Mapping[str, Any]) -> tuple[Message, ...]:
    """Ask for a schema in words, since a reply is scored against it whether it is sent or not."""
    asked = f"\n\nReply with JSON that fits this schema: {json.dumps(schema, ensure_ascii=False)}"
    users = (at for at, message in enumerate(messages) if message.get("role") == "user")
    at = max(users, default=len(messages) - 1)
    content = messages[at].get("content") or ""
    if isinstance(content, list):
        content = [*content, {"type": "text", "text": asked}]
    else:
        content += asked
    return (*messages[:at], {**messages[at], "content": content}, *messages[at + 1 :])
