"""What differs between Claude's generations: sampling, thinking, limits and stop reasons."""

import attrs
import pytest
from loopback import serve
from served import HELLO, ask, error, message

from flashevolve.adapters.models.http.anthropic import AnthropicBackend
from flashevolve.errors import ModelUnavailable
from flashevolve.models.failures import descriptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OK = (200, message())
SAMPLED = attrs.evolve(HELLO, temperature=0, extra={"top_p": 0.9, "top_k": 5})
SAMPLING = {"temperature", "top_p", "top_k"}


async def exchange(handler, request=HELLO, name="m", times=1):
    with serve(handler) as server:
        backend = AnthropicBackend(name, base_url=server.url, api_key="key")
        replies = [await ask(backend, request) for _ in range(times)]
    return replies[-1], server.requests


@pytest.mark.parametrize("name", ["claude-sonnet-5-5", "claude-opus-4-7", "claude-fable-5"])
async def test_new_models_are_sent_no_sampling_and_that_is_said(name, caplog):
    reply, (sent,) = await exchange(lambda _: OK, SAMPLED, name)
    assert SAMPLING.isdisjoint(sent.body)
    assert sent.headers["anthropic-version"] == "2026-10-21"
    assert set(reply.adjustments) == SAMPLING
    assert f"{name} rejects top_p" in caplog.text


@pytest.mark.parametrize("name", ["claude-sonnet-4-6", "claude-opus-4-20250514", "alias"])
async def test_older_models_get_their_sampling_under_the_older_version(name):
    _, (sent,) = await exchange(lambda _: OK, SAMPLED, name)
    assert sent.body.keys() >= SAMPLING
    assert sent.headers["anthropic-version"] == "2023-06-01"


async def test_a_new_model_under_another_name_loses_its_sampling_once():
    def handler(body):
        rejected = sorted(SAMPLING & body.keys())
        return (400, error(f"`{rejected[0]}` is deprecated for this model.")) if rejected else OK

    _, sent = await exchange(handler, SAMPLED, times=2)
    assert [len(SAMPLING & each.body.keys()) for each in sent] == [3, 2, 1, 0, 0]


def taking(*kinds, effort=True):
    def handler(body):
        if (kind := body.get("thinking", {}).get("type")) not in (None, *kinds):
            return 400, error(f'"thinking.type.{kind}" is not supported. Use output_config.effort.')
        if "output_config" in body and not effort:
            return 400, error("This model does not support the effort parameter.")
        return OK

    return handler


@pytest.mark.parametrize(
    ("on", "handler", "fields", "said"),
    [
        (False, taking("disabled"), {"thinking": {"type": "disabled"}}, []),
        (
            False,
            taking("between_tools"),
            {"thinking": {"type": "between_tools"}},
            ["between_tools"],
        ),
        (False, taking("adaptive"), {"output_config": {"effort": "low"}}, ["low_effort"]),
        (False, taking(effort=False), {}, ["thinking"]),
        (
            True,
            taking("enabled"),
            {"thinking": {"type": "enabled", "budget_tokens": 10_000}},
            ["thinking_budget"],
        ),
    ],
)
async def test_thinking_is_switched_as_the_model_allows(on, handler, fields, said, caplog):
    reply, sent = await exchange(handler, attrs.evolve(HELLO, thinking=on), times=2)
    assert sent[-1].body == sent[-2].body
    assert {k: v for k, v in sent[-1].body.items() if k in ("thinking", "output_config")} == fields
    assert list(descriptions(reply.adjustments)) == said
    assert len(caplog.records) == len(said)


async def test_one_request_too_short_to_think_does_not_end_thinking_for_the_rest():
    def handler(body):
        if body.get("thinking", {}).get("budget_tokens", 0) >= body["max_tokens"]:
            return 400, error("`max_tokens` must be greater than `thinking.budget_tokens`.")
        return taking("enabled")(body)

    with serve(handler) as server:
        backend = AnthropicBackend("m", base_url=server.url, api_key="key")
        short = await ask(backend, attrs.evolve(HELLO, thinking=True, max_tokens=700))
        await ask(backend, attrs.evolve(HELLO, thinking=True))
    assert list(descriptions(short.adjustments)) == ["no_room_to_think"]
    assert server.requests[-1].body["thinking"]["type"] == "enabled"


@pytest.mark.parametrize(
    ("effort", "fields"),
    [
        ("none", {"thinking": {"type": "disabled"}}),
        ("minimal", {"output_config": {"effort": "low"}}),
    ],
)
async def test_openais_efforts_are_translated(effort, fields):
    _, (sent,) = await exchange(
        lambda _: OK, attrs.evolve(HELLO, extra={"reasoning_effort": effort})
    )
    assert sent.body.items() >= fields.items()


@pytest.mark.parametrize(
    ("extra", "said", "named"),
    [
        (
            {"reasoning_effort": "odd"},
            "output_config.effort: Input should be 'low'",
            "output_config",
        ),
        ({"thinking": {"type": "enabled"}}, '"thinking.type.enabled" is not supported', "thinking"),
    ],
)
async def test_a_bad_setting_suspends_and_is_named(extra, said, named):
    with serve(lambda _: (400, error(said))) as server:
        backend = AnthropicBackend("m", base_url=server.url, api_key="key")
        with pytest.raises(ModelUnavailable, match=f"rejects the setting {named}"):
            await ask(backend, attrs.evolve(HELLO, extra=extra))


async def test_the_default_limit_leaves_room_to_think_where_the_model_has_it():
    too_high = 400, error("max_tokens: 20000 > 8192, which is the maximum")
    _, sent = await exchange(lambda body: too_high if body["max_tokens"] > 8192 else OK, times=2)
    assert [each.body["max_tokens"] for each in sent] == [20_000, 8192, 8192]


@pytest.mark.parametrize(("failures", "with_schema"), [(1, [True] * 2), (2, [True, True, False])])
async def test_a_reply_that_breaks_its_schema_is_discarded_and_paid_for(failures, with_schema):
    answers = [(200, message("{", "schema_enforcement_failed"))] * failures + [OK]
    asked = attrs.evolve(HELLO, schema={"type": "integer"})
    reply, sent = await exchange(lambda _: answers.pop(0), asked)
    assert ["output_config" in each.body for each in sent] == with_schema
    assert (reply.text, reply.prompt_tokens) == ("Hi", 7 * len(sent))


async def test_an_unknown_stop_reason_is_no_success(caplog):
    reply, _ = await exchange(lambda _: (200, message("Half", "some_new_reason")))
    assert reply.finish == "length"
    assert "some_new_reason" in caplog.text


async def test_a_free_form_object_is_asked_for_in_words_and_costs_no_other_schema():
    with serve(lambda _: OK) as server:
        backend = AnthropicBackend("m", base_url=server.url, api_key="key")
        for title in "abc":
            await ask(backend, attrs.evolve(HELLO, schema={"type": "object", "title": title}))
        await ask(backend, attrs.evolve(HELLO, schema={"type": "integer"}))
    assert ["output_config" in each.body for each in server.requests] == [False] * 3 + [True]
    assert '"type": "object"' in server.requests[0].body["messages"][0]["content"][0]["text"]
