"""Writes down an agent's model calls, tool uses and errors for the reflector, in any API's form."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping

import attrs

from flashevolve._util.reasoning import without_reasoning
from flashevolve._util.text import clip, fit
from flashevolve.adapters.evolve.agent.files import FRONT_MATTER
from flashevolve.adapters.evolve.agent.routes import ROUTES
from flashevolve.values import Json

_SYSTEM_ROLES = ("system", "developer")
_SHORTEST_QUOTED_FILE = 40  # a shorter text might be in a prompt by chance
_SHORTEST_LINE = 160


@attrs.define
class Step:
    """Holds the lines of one call: what was new in its request, and then its reply."""

    lines: list[str]
    ended: bool = False

    def end(self, status: int, text: str) -> None:
        reply, self.ended = json.loads(text), True
        if status != 200:
            error = reply.get("error", reply)
            said = error.get("message", error) if isinstance(error, dict) else error
            self.lines.append(f"error: HTTP {status}: {_as_text(said)}")
        else:
            self.lines += _lines(_said(reply), "model")


@attrs.define
class Transcript:
    """Collects the steps of one rollout. The text of each of `files` is shown as its name."""

    files: Mapping[str, str]
    _steps: list[Step] = attrs.Factory(list)
    _systems: set[str] = attrs.Factory(set)

    def begin(self, route: str, body: object) -> Step:
        """Add a call. A request repeats the conversation, so only its newest turns are kept."""
        self._steps.append(step := Step([]))
        if route not in ROUTES or not isinstance(body, dict) or not ROUTES[route].turns:
            step.lines.append(f"request: {route}")
            return step
        given = body.get(ROUTES[route].turns)
        turns = given if isinstance(given, list) else [given]
        system = [body.get("system"), body.get("instructions"), *filter(_is_system, turns)]
        new = [*itertools.takewhile(lambda turn: not _is_the_models(turn), reversed(turns))]
        for line in _lines(system, "system"):
            if line not in self._systems:
                self._systems.add(line)
                step.lines.append(line)
        step.lines += _lines([turn for turn in reversed(new) if not _is_system(turn)], "user")
        return step

    def text(self, limit: int) -> str:
        """Return the steps in at most `limit` characters, cutting the longest lines first."""
        lines = []
        for number, step in enumerate(self._steps, 1):
            unanswered = [] if step.ended else ["(the agent ended before the reply came)"]
            lines += [f"[call {number}]", *map(self._with_names, step.lines), *unanswered]
        return clip("\n".join(fit(lines, limit - len(lines), shortest=_SHORTEST_LINE)), limit)

    def _with_names(self, line: str) -> str:
        for name, saved in self.files.items():
            text = saved.removeprefix("\ufeff").replace("\r\n", "\n")
            for form in map(str.strip, (saved, text, FRONT_MATTER.sub("", text, count=1))):
                if len(form) >= _SHORTEST_QUOTED_FILE:
                    line = line.replace(form, f"[the text of {name}]")
        return line


def _is_system(turn: Json) -> bool:
    return isinstance(turn, dict) and turn.get("role") in _SYSTEM_ROLES


def _is_the_models(turn: Json) -> bool:
    if not isinstance(turn, dict):
        return False
    return turn.get("role") == "assistant" or str(turn.get("type")).endswith(("_call", "reasoning"))


def _said(reply: Json) -> Json:
    match reply:
        case {"choices": [first, *_]} if isinstance(first, dict):
            return first.get("message") or first.get("text")
    return reply.get("output") or reply.get("content")


def _lines(content: Json, speaker: str) -> Iterator[str]:
    """Yield a line for each text, tool call and tool result in turns, items or parts."""
    match content:
        case str() if text := (without_reasoning(content) if speaker == "model" else content):
            yield f"{speaker}: {text.strip()}"
        case list():
            for each in content:
                yield from _lines(each, speaker)
        case {"type": "thinking" | "redacted_thinking" | "reasoning"}:
            return
        case {"function": {"name": name, "arguments": given}}:
            yield f"tool call: {name}({_as_text(given)})"
        case {"name": name, "arguments": given} | {"name": name, "input": given}:
            yield f"tool call: {name}({_as_text(given)})"
        case {"role": "tool"} | {"type": "tool_result"}:
            label = "tool error" if content.get("is_error") else "tool result"
            yield from _lines(content.get("content") or "(empty)", label)
        case {"call_id": _, "output": output}:
            yield from _lines(output or "(empty)", "tool result")
        case {"text": text} | {"type": "refusal", "refusal": text}:
            yield from _lines(text, speaker)
        case {"role": _} | {"content": _}:
            yield from _lines(
                [content.get(x) for x in ("content", "refusal", "tool_calls")], speaker
            )
        case {"type": kind, "action": action}:
            yield f"tool call: {kind}({_as_text(action)})"
        case {"type": kind}:
            yield f"{speaker}: [{kind}]"


def _as_text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
