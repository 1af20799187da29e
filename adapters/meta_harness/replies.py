"""Reads tool calls from a reply: JSON objects, each perhaps followed by a fence of Python."""

from __future__ import annotations

import re
from collections.abc import Iterator

from flashevolve._util.fences import fenced_blocks
from flashevolve._util.reasoning import without_reasoning
from flashevolve.backend import Reply
from flashevolve.metrics.json_replies import objects_in
from flashevolve.values import Json

_DEFINES_A_HARNESS = re.compile(r"^class \w+\(.*Harness\b", re.MULTILINE)


class Reader:
    """Reads the replies of the proposer."""

    def spoken(self, reply: Reply) -> str:
        """Return a reply's text without its reasoning."""
        return without_reasoning(reply.text)

    def tool_calls(self, reply: Reply) -> list[dict[str, Json]]:
        """List the calls, with any code as `source`. A harness with no call counts as submitted."""
        calls: list[dict[str, Json]] = []
        pieces = list(_pieces(self.spoken(reply)))
        for is_code, text in pieces[:-1] if reply.finish == "length" else pieces:
            if not is_code:
                calls += [_flattened(each) for each in self._objects(text) if "tool" in each]
            elif calls and calls[-1]["tool"] in ("try", "submit") and "source" not in calls[-1]:
                calls[-1]["source"] = text
            elif _DEFINES_A_HARNESS.search(text):
                calls.append({"tool": "submit", "source": text, "implied": True})
        # Beside real calls, such code is more likely a quotation or a sketch.
        return [call for call in calls if "implied" not in call] or calls

    def harness(self, reply: Reply) -> str | None:
        """Return the reply's last whole harness."""
        blocks = [text for is_code, text in _pieces(self.spoken(reply)) if is_code]
        return next(filter(_DEFINES_A_HARNESS.search, reversed(blocks)), None)

    def plain(self, reply: Reply) -> str:
        """Return what a tiny model said in answer to a question."""
        return self.spoken(reply).strip()

    def _objects(self, text: str) -> list[dict[str, Json]]:
        return objects_in(text)


def _flattened(call: dict[str, Json]) -> dict[str, Json]:
    nested = call.get("arguments") or call.get("args")
    return {**(nested if isinstance(nested, dict) else {}), **call}


def _pieces(text: str) -> Iterator[tuple[bool, str]]:
    """Split a text into prose and code, ending in prose. An unclosed fence is left out."""
    text, position = text.replace("\r\n", "\n"), 0
    for block in fenced_blocks(text):
        if block.inline:
            continue
        yield False, text[position : block.start]
        if block.closed:
            yield not block.text.lstrip().startswith(("{", "[")), f"{block.text}\n"
        position = block.end
    yield False, text[position:]
