"""Listed prices, and what a reply costs."""

import datetime

import genai_prices as library
import pytest

from flashevolve import Model, Reply
from flashevolve.adapters.models.http.openai import read_completion
from flashevolve.backend import Extras
from flashevolve.models.model import describe_model
from flashevolve.models.usage import cost_of, listed_price, price_of, usage_in

USED = Reply("", "stop", 100, 40, cached_tokens=60, reasoning_tokens=30, cache_write_tokens=20)


@pytest.mark.parametrize(
    ("price", "cost", "saving"),
    [
        ((2, 10), 610, -10),
        ((2, 10, 0.5), 520, 80),
        ((2, 10, 0.5, 20), 820, 80),
        ((2, 10, 0.5, 20, 4), 850, 50),
    ],
)
def test_each_kind_of_token_has_its_own_price(price, cost, saving):
    model = Model("openai/m", price=price)
    assert cost_of(model, USED) == pytest.approx(cost / 1e6)
    assert price_of(model).cache_saving(USED) == pytest.approx(saving / 1e6)


def test_a_listed_price_is_the_default_and_stays_out_of_the_log():
    model = Model("gpt-6-luna")
    assert cost_of(model, USED) > 0
    assert describe_model(model)["price"] is None
    assert price_of(Model("gpt-6-luna", price=(0, 0))).cost(USED) == 0


@pytest.mark.parametrize(
    "model",
    [
        Model("openai/my-own"),
        Model("hosted_vllm/gpt-6-luna"),
        Model("gpt-6-luna", extra={"service_tier": "unheard-of"}),
        Model("perplexity/sonar"),  # it charges for each request as well
        Model(lambda messages: ""),
    ],
)
def test_a_price_that_is_not_listed_is_not_guessed(model):
    assert price_of(model) is None


@pytest.mark.parametrize("prompt_tokens", [100, 300_000])
@pytest.mark.parametrize(
    ("name", "seller", "listed_as"),
    [
        ("gpt-6-luna", "openai", "gpt-6-luna"),
        ("openai/responses/gpt-5.5-pro", "openai", "gpt-5.5-pro"),
        ("openai/gpt-5.5-20260423", "openai", "gpt-5.5-2026-04-23"),
        ("azure/gpt-6.2-sol", "azure", "gpt-6.2-sol"),
        ("claude-sonnet-5-5", "anthropic", "claude-sonnet-5-5"),
        ("openrouter/anthropic/claude-sonnet-5.5", "openrouter", "anthropic/claude-sonnet-5.5"),
        ("gemini/gemini-3.1-pro-preview", "google", "gemini-3.1-pro-preview"),
        ("bedrock/us.anthropic.claude-sonnet-5-5", "aws", "us.anthropic.claude-sonnet-5-5"),
        ("litellm/xai/grok-4", "x-ai", "grok-4"),
    ],
)
def test_costs_agree_with_genai_prices(name, seller, listed_as, prompt_tokens):
    parts = {"cache_read_tokens": 60, "cache_write_tokens": 20, "output_reasoning_tokens": 30}
    usage = library.Usage(input_tokens=prompt_tokens, output_tokens=40, **parts)
    when = datetime.datetime(2026, 12, 1)
    theirs = library.calc_price(usage, listed_as, provider_id=seller, genai_request_timestamp=when)
    reply = Reply("", "stop", prompt_tokens, 40, "", 60, 30, 20)
    ours = listed_price(name, prompt_tokens, when.date()).cost(reply)
    assert ours == pytest.approx(float(theirs.total_price))


NOTHING = {"input_tokens": 0, "output_tokens": 0}
HOUR = {"ephemeral_1h_input_tokens": 100_000}
COMPACTION = {"type": "compaction", "input_tokens": 150_000, "output_tokens": 3_000}


@pytest.mark.parametrize(
    ("name", "body", "cost"),
    [
        ("gpt-6.2-sol", {"service_tier": "fast", "usage": {"prompt_tokens": 100_000}}, 0.40),
        ("gpt-6.2-sol", {"service_tier": "flex", "usage": {"prompt_tokens": 100_000}}, None),
        ("gpt-6.2-sol", {"output": [{"type": "web_search_call"}] * 3, "usage": NOTHING}, 0.03),
        ("gpt-6.2-sol", {"output": [{"type": "image_generation_call"}], "usage": NOTHING}, None),
        ("openai/text-embedding-3-small", {"usage": {"prompt_tokens": 1_000_000}}, 0.02),
        ("claude-opus-5-5", {"usage": {"input_tokens": 100_000, "speed": "fast"}}, 0.80),
        (
            "claude-sonnet-5-5",
            {"usage": {"cache_creation_input_tokens": 100_000, "cache_creation": HOUR}},
            0.40,
        ),
        ("claude-sonnet-5-5", {"usage": {"server_tool_use": {"web_search_requests": 10}}}, 0.10),
        (
            "claude-sonnet-5-5",
            {"usage": {"iterations": [COMPACTION, {"type": "message", "input_tokens": 9_000}]}},
            0.33,
        ),
        ("claude-sonnet-5-5", {"usage": "nonsense", "output": 3}, 0),
    ],
)
def test_a_response_is_priced_in_full_or_not_at_all(name, body, cost):
    assert cost_of(Model(name), usage_in(body)) == pytest.approx(cost)


def test_the_list_is_as_new_as_the_library():
    assert price_of(Model("deepseek/deepseek-chat")).input == pytest.approx(0.14)


def test_a_providers_reply_counts_searches_and_ignores_a_servers_own_name_for_its_tier():
    usage = {"prompt_tokens": 9, "server_tool_use": {"web_search_requests": 2}}
    body = {"choices": [{"message": {"content": "Hi"}}], "service_tier": "on_demand"}
    assert read_completion({**body, "usage": usage}).extras == Extras(web_searches=2)
