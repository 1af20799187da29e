"""Works out what a call used, and what that costs.

Tokens are those that the server reports, and an estimate of any that it leaves out. They are priced
by the model's own `price`, or else by the list in genai-prices.

A price is never guessed. If the list lacks the model, its service tier or a tool that the server
ran, the answer is None, and a cap on cost then stops the run. The library takes a third of a
second to import and works in decimals, so it is loaded when needed and asked only for rates.
"""

from __future__ import annotations

import datetime
import functools
import re
from collections import Counter
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import attrs

from flashevolve._util.text import count_tokens
from flashevolve.backend import Extras, Reply, Request, ToolCall
from flashevolve.errors import ModelUnavailable
from flashevolve.models.model import Model, provider_and_name
from flashevolve.values import Json, plain

if TYPE_CHECKING:
    from genai_prices import types

# Tokens


_IMAGE_TOKENS = 1600  # about what a picture of a megapixel costs, whatever its size in bytes
_UNPRICED_TOOLS = ("code_interpreter_call", "image_generation_call")


def usage_in(body: Json) -> Reply:
    """Return a reply with no text, and all the usage in a response of OpenAI's or Anthropic's."""
    usage = field(body, "usage")
    # Anthropic's totals leave out the steps, such as a compaction, that are not the message's own.
    steps = [usage, *(x for x in _listed(usage, "iterations") if field(x, "type") != "message")]

    def total(*paths: str) -> int:
        counts = (field(step, *path.split(".")) for step in steps for path in paths)
        return sum(count for count in counts if type(count) is int and count > 0)

    is_chat = total("prompt_tokens", "completion_tokens") > 0
    into = "prompt_tokens" if is_chat else "input_tokens"
    out = "completion_tokens" if is_chat else "output_tokens"
    sent, received = total(into), total(out)
    read, written = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    if not is_chat:  # Anthropic counts these apart. A gateway that adds them has them in its total.
        sent += read + written
    elif sent:  # xAI and Gemini count reasoning only in the total
        received = max(received, total("total_tokens") - sent)
    else:
        sent = max(0, total("total_tokens") - received)
    tools = Counter(str(field(each, "type")) for each in _listed(body, "output"))
    extras = Extras(
        service_tier=str(field(body, "service_tier") or field(usage, "service_tier") or ""),
        speed=str(field(usage, "speed") or ""),
        hour_cache_write_tokens=total("cache_creation.ephemeral_1h_input_tokens"),
        web_searches=total("server_tool_use.web_search_requests") + tools["web_search_call"],
        file_searches=tools["file_search_call"],
        other_tool=next((name for name in _UNPRICED_TOOLS if tools[name]), ""),
    )
    return Reply(
        "",
        prompt_tokens=sent,
        completion_tokens=received,
        cached_tokens=total(f"{into}_details.cached_tokens") or (0 if is_chat else read),
        cache_write_tokens=total(f"{into}_details.cache_write_tokens") or written,
        reasoning_tokens=total(*(f"{out}_details.{x}_tokens" for x in ("reasoning", "thinking"))),
        extras=extras,
    )


def field(value: object, *path: str | int) -> object:
    """Follow keys and positions into a body, where anything may be missing or of another type."""
    for step in path:
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) and len(value) > step else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _listed(value: Json, name: str) -> list[Json]:
    return found if isinstance(found := field(value, name), list) else []


def checked_reply(reply: object, request: Request) -> Reply:
    """Return a reply that the log can hold, with each missing count estimated so that caps hold."""
    if not isinstance(reply, Reply):
        raise ModelUnavailable(f"it returned a {type(reply).__name__}; it must return a Reply")
    *fields, extras, calls = attrs.astuple(reply, recurse=False)
    are_calls = isinstance(calls, tuple | list) and all(map(_is_call, calls))
    match plain(fields) if isinstance(extras, Extras) and are_calls else None:
        case [
            str(text),
            "stop" | "length" | "refusal" as finish,
            sent,
            received,
            str(note),
            cached,
            reasoning,
            written,
            bool(filtered),
            [*adjustments],
            bool(estimated),
        ] if all(map(_is_count, (sent, received, cached, reasoning, written))):
            cached, reasoning, written = cached or 0, reasoning or 0, written or 0
            reported = sent, received
            if not sent:
                sent = max(estimated_tokens(request), cached + written)
            if not received:
                # With no text to go by, a reply that was cut off spent its limit on reasoning.
                limit = request.max_tokens if finish == "length" and not text else None
                written_out = "".join([text, *(x.name + x.arguments for x in calls)])
                received = limit or count_tokens(written_out) + reasoning
            estimated |= (sent, received or reported[1]) != reported
            details = cached, reasoning, written, filtered, tuple(map(str, adjustments))
            return Reply(text, finish, sent, received, note, *details, estimated, extras, (*calls,))
    raise ModelUnavailable(f"it returned a Reply with a field of the wrong type: {reply!r}")


def estimated_tokens(request: Request) -> int:
    """Estimate the tokens in a request's prompt."""
    texts, images = [str(request.schema or ""), *map(str, request.tools)], 0
    texts += [each for each in (request.extra or {}).values() if isinstance(each, str)]
    for message in request.messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, Mapping) and "image_url" in part:
                images += 1
            else:
                texts.append(str(part.get("text", part) if isinstance(part, Mapping) else part))
    return count_tokens("".join(texts)) + images * _IMAGE_TOKENS


def _is_call(call: object) -> bool:
    return isinstance(call, ToolCall) and type(call.name) is type(call.arguments) is str


def _is_count(value: object) -> bool:
    return value is None or (type(value) is int and value >= 0)


# Prices


_Tiers = tuple[tuple[str, str], ...]

_CACHE_WRITE_FACTOR, _HOUR_CACHE_WRITE_FACTOR = 1.25, 2.0  # of the input price
_STANDARD_TIERS = (None, "", "auto", "default", "standard", "standard_only")
_SELLERS = {
    "azure_ai": "azure",
    "bedrock": "aws",
    "bedrock_converse": "aws",
    "cohere_chat": "cohere",
    "fireworks_ai": "fireworks",
    "gemini": "google",
    "moonshot": "moonshotai",
    "together_ai": "together",
    "vertex_ai": "google",
    "xai": "x-ai",
}
"""The library's names for those providers that a model's prefix spells differently."""
_SELF_HOSTED = ("", "agent", "hosted_vllm", "local", "ollama", "ollama_chat", "vllm")


@runtime_checkable
class Forwarder(Protocol):
    """A backend that passes requests on to several models, each with its own price."""

    def billed_as(self, request: Request) -> Model | None:
        """Return the model that a request goes to, with any service tier, or None if it is free."""

    def least_reply_tokens(self, request: Request) -> int:
        """Return the lowest limit on its reply that a request can take, or 0."""


@attrs.frozen
class Price:
    """What a million tokens of each kind cost, and what one search does, if that is known."""

    input: float
    output: float
    cached: float = attrs.Factory(lambda self: self.input, takes_self=True)
    reasoning: float = attrs.Factory(lambda self: self.output, takes_self=True)
    cache_write: float = attrs.Factory(
        lambda self: self.input * _CACHE_WRITE_FACTOR, takes_self=True
    )
    hour_cache_write: float = attrs.Factory(
        lambda self: self.input * _HOUR_CACHE_WRITE_FACTOR, takes_self=True
    )
    web_search: float | None = None
    file_search: float | None = None

    def cost(self, reply: Reply) -> float:
        """Return the cost of a reply's tokens, and of those searches that have a price."""
        reasoning = min(reply.reasoning_tokens, reply.completion_tokens)
        uncached = (
            reply.prompt_tokens * self.input
            + (reply.completion_tokens - reasoning) * self.output
            + reasoning * self.reasoning
        )
        searches = reply.extras.web_searches * (self.web_search or 0)
        searches += reply.extras.file_searches * (self.file_search or 0)
        return max(0.0, uncached / 1e6 - self.cache_saving(reply)) + searches

    def cache_saving(self, reply: Reply) -> float:
        """Return what the prompt cache took off a reply's cost. Writes make this negative."""
        read = min(reply.cached_tokens, reply.prompt_tokens)
        written = min(reply.cache_write_tokens, reply.prompt_tokens - read)
        for_an_hour = min(reply.extras.hour_cache_write_tokens, written)
        return (
            read * (self.input - self.cached)
            + (written - for_an_hour) * (self.input - self.cache_write)
            + for_an_hour * (self.input - self.hour_cache_write)
        ) / 1e6

    def covers(self, reply: Reply) -> bool:
        """Say whether all that the server did for a reply has a price."""
        used = reply.extras
        return not (
            used.other_tool
            or (used.web_searches and self.web_search is None)
            or (used.file_searches and self.file_search is None)
        )


def price_of(model: Model, prompt_tokens: int = 0) -> Price | None:
    """Return the model's price for a prompt of this length, or None if it is unknown."""
    return _price(model, prompt_tokens, model.extra.get("service_tier"), model.extra.get("speed"))


def price_for(model: Model, reply: Reply) -> Price | None:
    """Return the price of a reply, in the tier that served it, which need not be that asked for."""
    tier = reply.extras.service_tier or model.extra.get("service_tier")
    return _price(model, reply.prompt_tokens, tier, reply.extras.speed or model.extra.get("speed"))


def cost_of(model: Model, reply: Reply) -> float | None:
    """Return the whole cost of a reply, or None if any part of it is unknown."""
    price = price_for(model, reply)
    return price.cost(reply) if price and (model.price or price.covers(reply)) else None


def table_source() -> str:
    """Return the name and version of the library that lists the prices."""
    return f"genai-prices {metadata.version('genai-prices')}"


def _price(model: Model, prompt_tokens: int, tier: object, speed: object) -> Price | None:
    if model.price is not None:
        return Price(*model.price)
    if not isinstance(name := getattr(model.source, "priced_as", model.source), str):
        return None
    tiers = (("service_tier", tier), ("speed", speed))
    special = tuple((field, str(value)) for field, value in tiers if value not in _STANDARD_TIERS)
    return listed_price(name, prompt_tokens, datetime.datetime.now(datetime.UTC).date(), special)


def listed_price(
    name: str, prompt_tokens: int, day: datetime.date, tiers: _Tiers = ()
) -> Price | None:
    """Return the listed price in dollars for a model's name, a prompt's length and a day."""
    bands = _prices_by_length(name, day, tiers)
    return next((price for above, price in bands if prompt_tokens > above), None)


@functools.lru_cache(256)
def _prices_by_length(
    name: str, day: datetime.date, tiers: _Tiers
) -> list[tuple[int, Price | None]]:
    """Return each price with the length of prompt above which it holds, the longest first."""
    if (listed := _listed_model(name)) is None:
        return []
    offered = {each for variant in listed.price_variants or () for each in variant.when.items()}
    if not offered.issuperset(tiers):
        return []
    # Where the hour changes the price, the highest is taken, so that a cap holds.
    hours = (datetime.datetime.combine(day, datetime.time(n), datetime.UTC) for n in range(24))
    rates = max(
        (listed.get_prices(hour, dict(tiers)) for hour in hours),
        key=lambda each: (_converted(each, 0) or Price(0, 0)).output,
    )
    starts = {tier.start for rate in vars(rates).values() for tier in getattr(rate, "tiers", ())}
    return [(above, _converted(rates, above + 1)) for above in sorted({-1, *starts}, reverse=True)]


def _listed_model(source: str) -> types.ModelInfo | None:
    prefix, name = provider_and_name(source)
    if prefix == "litellm":
        prefix, _, name = name.partition("/")
    if prefix in _SELF_HOSTED:
        return None
    from genai_prices.data import providers

    seller = next((each for each in providers if each.id == _SELLERS.get(prefix, prefix)), None)
    name = re.sub("^(responses|converse|invoke)/", "", name)  # these choose an API, not a model
    return seller.find_model(name, all_providers=providers) if seller else None


def _converted(listed: types.ModelPrice, prompt_tokens: int) -> Price | None:
    """Convert the library's rates, unless the model charges for more than tokens and searches."""
    from genai_prices.types import calc_unit_price

    def rate(name: str, otherwise: float = 0.0, per: int = 1) -> float:
        given = getattr(listed, name)
        return otherwise if given is None else float(calc_unit_price(given, 1, prompt_tokens, per))

    if listed.requests_kcount or (vars(listed) and listed.input_mtok is None):
        return None
    sent, received = rate("input_mtok"), rate("output_mtok")
    return Price(
        sent,
        received,
        cached=rate("cache_read_mtok", sent),
        reasoning=rate("output_reasoning_mtok", received),
        cache_write=rate("cache_write_mtok", sent),
        hour_cache_write=rate("cache_write_1h_mtok", sent * _HOUR_CACHE_WRITE_FACTOR),
        web_search=rate("web_searches_kcount", per=1000) or None,
        file_search=rate("storage_searches_kcount", per=1000) or None,
    )
