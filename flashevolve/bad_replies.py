"""Tells why a model call gave nothing usable, from its record alone, and warns of it."""

from collections.abc import Callable, Iterable, Iterator

from flashevolve import events as ev
from flashevolve._util.diagnostics import logger
from flashevolve._util.markup import without_reasoning
from flashevolve._util.text import one_line
from flashevolve.values import Json

MAX_DETAIL = 400
PROBE, CUT = ">probe", ">cut"
"""These end the key of a call that was paid for, but whose reply no stage was given."""
CUT_OFF_EFFECT = "A row's answer is still scored as far as it goes; a rewrite may be dropped."

_REFUSALS: dict[str, ev.BadReplyCause] = {
    "filtered": "filtered",
    "too_long": "oversize",
    "over_budget": "oversize",
}
_EXCERPT = 120
_MEANINGS: dict[ev.BadReplyCause, str] = {
    "filtered": "was blocked by a content filter",
    "refused": "was refused",
    "empty": "was empty",
    "cut_off": "was cut off at the token limit",
    "oversize": "was lost, as it or its request was too long",
    "malformed": "was not in the form asked for",
}
_FLAG_PREFIXES = {"task": "--", **{x: f"--{x}-" for x in ("reflection", "judge", "teacher")}}


def cause_of(call: ev.Effect | None) -> ev.BadReplyCause | None:
    """Return what was wrong with a model call's reply, or None if nothing was."""
    if not isinstance(call, ev.ModelCalled):
        return None
    if (reply := call.reply) is None:
        failure = call.failure
        refused = failure is not None and failure.kind == "refused"
        return _REFUSALS.get(failure.cause, "refused") if failure and refused else None
    if reply.finish == "stop":
        cause: ev.BadReplyCause = "empty"
        if reply.tool_calls or (reply.text and not reply.text.isspace()):
            return None
    elif reply.finish == "length":
        cause = "cut_off"
    else:
        cause = "filtered" if reply.filtered else "refused"
    return None if call.key.endswith((PROBE, CUT)) else cause


def lacks_answer(call: ev.ModelCalled) -> bool:
    """Say whether a call gave no text to work with, not even text that was cut off."""
    reply = call.reply
    if not reply or reply.finish == "refusal":
        return True
    return not (reply.tool_calls or without_reasoning(reply.text).strip())


def calls_given_to_stages(events: Iterable[ev.Event]) -> Iterator[ev.ModelCalled]:
    calls = (event for event in events if isinstance(event, ev.ModelCalled))
    return (call for call in calls if not call.key.endswith((PROBE, CUT)))


def first_if_all(
    effects: Iterable[ev.Effect], is_bad: Callable[[ev.ModelCalled], object]
) -> ev.ModelCalled | None:
    """Return the first call of a model whose calls among these effects were all bad."""
    by_role: dict[str, list[ev.ModelCalled]] = {}
    for call in calls_given_to_stages(effects):
        by_role.setdefault(call.request["model"], []).append(call)
    return next((calls[0] for calls in by_role.values() if all(map(is_bad, calls))), None)


def describe(call: ev.ModelCalled) -> str:
    """Name a bad call by its model and the end of its request, and say what the server said."""
    said = call.failure.message if call.failure else call.reply and call.reply.note
    asked = one_line(_last_text(call.request["messages"]), _EXCERPT)
    text = f'the {call.request["model"]} model, asked "{asked}"'
    return one_line(f"{text}: {said}" if said else text, MAX_DETAIL)


def warn(cause: ev.BadReplyCause, role: str | None, example: str) -> None:
    """Say what a kind of bad reply means, and which setting changes it.

    The words depend only on the cause and the role, so that a command can show them once.
    """
    whose = f" of the {role} model" if role else ""
    text = f"a reply{whose} {_MEANINGS[cause]}. {_remedy(cause, role)}"
    logger().warning(text, example=example)


def _remedy(cause: ev.BadReplyCause, role: str | None) -> str:
    prefix = _FLAG_PREFIXES.get("task" if role == "baseline" else role or "")
    if cause == "cut_off":
        flag = f" ({prefix}reply-tokens)" if prefix else ""
        return f"{CUT_OFF_EFFECT} For longer replies, raise max_tokens{flag}."
    flag = f" ({prefix}model)" if prefix else ""
    return f"It may cost its row or proposal. If there are many, try another model{flag}."


def _last_text(messages: Json) -> object:
    content = messages[-1].get("content") if messages else ""
    if isinstance(content, list):  # images are left out
        return " ".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content
