"""A model that answers in one piece, in the three APIs, and a job of one call to try things in."""

import json

import attrs

import flashevolve as fe
from flashevolve.adapters.evolve.agent.forwarding import SERVICES, role_of
from flashevolve.log.serialization import USER_CODE

OPENAI_KEY, ANTHROPIC_KEY = "real-openai-key-0123456789", "real-anthropic-key-0123456789"
SAID, CITY = "It is 21° in Oslo.\u2028Enjoy.", {"city": "Oslo"}


def tool_using_model(body):
    """Calls the tool `weather` if it is offered one, and answers once it has the result."""
    calls = bool(body.get("tools")) and "sunny" not in json.dumps(body)
    reply = response if "input" in body else message if "claude" in body["model"] else chat
    return 200, {"model": body["model"], **reply(calls)}


def chat(calls):
    function = {"name": "weather", "arguments": json.dumps(CITY)}
    called = {
        "content": None,
        "tool_calls": [{"id": "c1", "type": "function", "function": function}],
    }
    said = {"role": "assistant", **(called if calls else {"content": SAID})}
    choice = {"index": 0, "message": said, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    usage["prompt_tokens_details"] = {"cached_tokens": 60}
    return {
        "id": "r1",
        "object": "chat.completion",
        "created": 1,
        "choices": [choice],
        "usage": usage,
    }


def response(calls):
    thought = {
        "id": "t1",
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "Hm."}],
    }
    called = {"type": "function_call", "call_id": "c1", "name": "weather"}
    called["arguments"] = json.dumps(CITY)
    text = {"type": "output_text", "text": SAID, "annotations": []}
    said = called if calls else {"type": "message", "role": "assistant", "content": [text]}
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    usage["input_tokens_details"] = {"cached_tokens": 60, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 4}
    return {
        **{"id": "r1", "object": "response", "created_at": 1, "status": "completed"},
        **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "usage": usage},
        "output": [thought, {"id": "o1", "status": "completed", **said}],
    }


def message(calls):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
    called = {"type": "tool_use", "id": "c1", "name": "weather", "input": CITY}
    return {
        **{"id": "r1", "type": "message", "role": "assistant", "stop_sequence": None},
        "content": [thought, called if calls else {"type": "text", "text": SAID}],
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 10},
    }


@attrs.frozen(kw_only=True)
class OneCall(fe.Workflow):
    function: object = attrs.field(metadata=USER_CODE)

    def stages(self):
        return [fe.Stage(self.call, cost=1)]

    def admit(self, state, context):
        return None

    async def call(self, ctx, item):
        return fe.Commit({0: 1}, await ctx.call(self.function, metric_call=True))


def job_of(function, run_dir=None, budget=None, **settings):
    """A job that calls a function once. Its value is the `data` of the best member."""
    models = {role_of(name): fe.Model(f"agent/{name}", **settings) for name in SERVICES}
    workflow = OneCall(seed={"a": ""}, function=function)
    return fe.Job(workflow, models, run_dir=run_dir, budget=budget or fe.Budget())
