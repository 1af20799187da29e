"""Prices replies, by the model's own `price` or else by the list in genai-prices.

A price is never guessed. If the list lacks the model, its service tier or a tool that the server
ran, the answer is None, and a cap on cost then stops the run. The library takes a third of a
second to import and works in decimals, so it is loaded when needed and asked only for rates.
"""

from __future__ import annotations

import datetime
import functools
import re
from importlib import metadata
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import attrs

from flashevolve.backend import Reply, Request
from flashevolve.models.model import Model, provider_and_name

if TYPE_CHECKING:
    from genai_prices import types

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
