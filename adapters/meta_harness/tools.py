"""Reads the proposer's tool calls from its replies, and runs them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

import attrs

from flashevolve._util.markup import fenced_blocks, without_reasoning
from flashevolve._util.text import clip, one_line
from flashevolve.adapters.meta_harness.archive import Archive
from flashevolve.adapters.meta_harness.candidates import MAX_SOURCE, SOURCE, candidate, slug
from flashevolve.adapters.meta_harness.evaluation import HarnessRows, HarnessTrial
from flashevolve.adapters.meta_harness.state import HarnessConfig
from flashevolve.adapters.sandbox import GuestFailed
from flashevolve.backend import Reply
from flashevolve.context import Context
from flashevolve.items import Work
from flashevolve.metrics.json_replies import objects_in
from flashevolve.pool import Member
from flashevolve.usercode import in_process
from flashevolve.values import Json

# Calls: JSON objects, each perhaps followed by a fence of Python


_DEFINES_A_HARNESS = re.compile(r"^class \w+\(.*Harness\b", re.MULTILINE)


def tool_calls(reply: Reply) -> list[dict[str, Json]]:
    """List the calls, with any code as `source`. A harness with no call counts as submitted."""
    calls: list[dict[str, Json]] = []
    pieces = list(_pieces(without_reasoning(reply.text)))
    for is_code, text in pieces[:-1] if reply.finish == "length" else pieces:
        if not is_code:
            calls += [_flattened(each) for each in objects_in(text) if "tool" in each]
        elif calls and calls[-1]["tool"] in ("try", "submit") and "source" not in calls[-1]:
            calls[-1]["source"] = text
        elif _DEFINES_A_HARNESS.search(text):
            calls.append({"tool": "submit", "source": text, "implied": True})
    # Beside real calls, such code is more likely a quotation or a sketch.
    return [call for call in calls if "implied" not in call] or calls


def harness_in(reply: Reply) -> str | None:
    """Return the reply's last whole harness."""
    blocks = [text for is_code, text in _pieces(without_reasoning(reply.text)) if is_code]
    return next(filter(_DEFINES_A_HARNESS.search, reversed(blocks)), None)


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


# The archive as files, in answers of bounded size


Files = Mapping[str, str]

_MAX_TERMS, _HITS_PER_FILE = 8, 5
_AROUND = 120


def under(files: Files, path: str) -> Files:
    folder = f"{path}/" if path else ""
    return {name: text for name, text in files.items() if name == path or name.startswith(folder)}


def listing(files: Files, path: str) -> str:
    depth = len(path.split("/")) if path else 0
    sizes: Counter[str] = Counter()
    for name, text in under(files, path).items():
        parts = name.split("/")
        entry = "/".join(parts[: depth + 1])
        sizes[f"{entry}/" if len(parts) > depth + 1 else entry] += len(text)
    return "".join(f"{name}  {size:,} characters\n" for name, size in sizes.items())


def page(text: str, offset: int, room: int) -> str:
    if offset >= len(text):
        return f"[it has {len(text):,} characters]"
    if (end := offset + room) >= len(text):
        return text[offset:]
    return f'{text[offset:end]}\n[{len(text) - end:,} more characters: use "offset": {end}]'


def search_tree(files: Files, wanted: str, room: int) -> str:
    """Search for plain text, so that no pattern can take more than a pass over the files."""
    terms = [term for each in wanted.lower().split("|") if (term := each.strip())][:_MAX_TERMS]
    found = ""
    for name, text in files.items():
        for line in _hits(name, text, terms):
            if len(found) + len(line) > room:
                return f"{found}[there is more: narrow the path or the text]"
            found += line
    return found or "No match. The text is taken literally, apart from | between alternatives."


def _hits(name: str, text: str, terms: list[str]) -> Iterator[str]:
    lowered = text.replace("İ", "I").lower()  # the one letter whose lower case is longer
    for term in terms:
        total, at = lowered.count(term), -len(term)
        for _ in range(min(total, _HITS_PER_FILE)):
            at = lowered.index(term, at + len(term))
            excerpt = text[max(0, at - _AROUND) : at + min(len(term), _AROUND) + _AROUND]
            yield f"{name} at offset {at}: {' '.join(excerpt.split())}\n"
        if total > _HITS_PER_FILE:
            yield f"{name} has {total} matches in all for {term[:_AROUND]!r}\n"


# The tools


Call = Mapping[str, Json]

_TRIAL_ROWS = 4  # to learn from, and as many again to predict


class _Misuse(Exception):
    """A tool was used wrongly. The message goes back to the proposer."""


def trial_calls(task: HarnessRows) -> int:
    """Return the most metric calls that one try makes."""
    rows = min(_TRIAL_ROWS, len(task.train))
    return rows * (1 + task.training.online)


class Tools:
    def __init__(self, config: HarnessConfig, ctx: Context, archive: Archive) -> None:
        self.archive = archive
        self.submitted: list[Work] = []
        self._config, self._ctx = config, ctx
        self._tries_left, self._finished = config.max_tries, False
        self._drafts: dict[str, str] = {}

    @property
    def done(self) -> bool:
        return self._finished or len(self.submitted) >= self._config.candidates

    async def use(self, call: Call, room: int) -> str:
        """Run a tool, and return its result in about `room` characters at most."""
        try:
            match call["tool"]:
                case "list":
                    listed = listing(self.archive.files, self._path(call))
                    return page(listed, _offset(call), room)
                case "read":
                    return page(self._file(call), _offset(call), room)
                case "search":
                    return await self._search(call, room)
                case "try":
                    return clip(await self._try(call), room)
                case "submit":
                    return self._submit(call)
                case "finish":
                    self._finished = True
                    return "Finished."
            raise _Misuse("the tools are list, search, read, try, submit and finish")
        except _Misuse as misuse:
            return f"Error: {misuse}."

    def _path(self, call: Call) -> str:
        path = str(call.get("path") or "").strip("./").removeprefix("archive").strip("/")
        if not under(self.archive.files, path):
            raise _Misuse(f"there is no {one_line(path, 100)!r}; list shows what there is")
        return path

    def _file(self, call: Call) -> str:
        files, path = self.archive.files, self._path(call)
        return files[path] if path in files else listing(files, path)

    async def _search(self, call: Call, room: int) -> str:
        wanted = call.get("text") or call.get("pattern") or call.get("query")
        if not isinstance(wanted, str):
            raise _Misuse('search needs "text"')
        files = under(self.archive.files, self._path(call))
        search = in_process(partial(search_tree, files))
        return str(await self._ctx.call(search, wanted, room))

    async def _try(self, call: Call) -> str:
        source = self._drafts[slug(call.get("name"))] = self._source(call)
        if not self._tries_left:
            raise _Misuse("you have no tries left, but you can submit it")
        self._tries_left -= 1
        try:
            await self._config.check(self._ctx, source)
            trial = await HarnessTrial(self._few_rows(), self._config.sandbox, source).run(
                self._ctx
            )
        except GuestFailed as failure:
            return f"It failed: {failure}"
        return f"It works, at a context cost of {trial.data['cost']:g}.\n{trial.data['traces']}"

    def _few_rows(self) -> HarnessRows:
        task = self._config.task
        numbers = self._ctx.random.choice(list(task.by_dataset(task.train).values()))
        drawn = self._ctx.random.sample(numbers, min(len(numbers), 2 * _TRIAL_ROWS))
        rows, half = [task.train[number] for number in drawn], max(1, len(drawn) // 2)
        once = attrs.evolve(task.training, epochs=1)
        return attrs.evolve(task, train=rows[:half], val=rows[-half:], training=once)

    def _submit(self, call: Call) -> str:
        source = self._source(call)
        if self.archive.holds(source) or {SOURCE: source} in (x.artifact for x in self.submitted):
            raise _Misuse("that very file has been submitted before")
        self.submitted.append(candidate(source, call, self._base(call)[1]))
        return f"Submitted {len(self.submitted)} of {self._config.candidates}."

    def _base(self, call: Call) -> tuple[str | None, Member | None]:
        """Return the source that a call builds on, and the member that it descends from.

        The base may be a file that this iteration submitted or tried, and that has no score yet.
        """
        name, member = slug(call.get("base")), self.archive.member(call.get("base"))
        for work in reversed(self.submitted) if call.get("base") else ():
            if work.artifact and work.data["name"] == name:
                parent = self.archive.pool[work.parents[0]] if work.parents else None
                return work.artifact[SOURCE], parent
        # Edits that name no base can only mean the file last tried.
        draft = self._drafts.get(name) if call.get("base") else [None, *self._drafts.values()][-1]
        return draft or (member.artifact[SOURCE] if member else None), member

    def _source(self, call: Call) -> str:
        source = call.get("source") or call.get("code") or self._drafts.get(slug(call.get("name")))
        if not source and call.get("edits"):
            source = self._base(call)[0]
        if not isinstance(source, str):
            raise _Misuse("give the file in a closed ```python fence after the call")
        edits = call.get("edits") or []
        for edit in edits if isinstance(edits, list) else [edits]:
            source = _edited(source, edit)
        if len(source) > MAX_SOURCE:
            raise _Misuse(f"a file may have {MAX_SOURCE:,} characters at most")
        return source


def _edited(source: str, edit: Json) -> str:
    match edit:
        case {"old": str(old), "new": str(new)} if source.count(old) == 1:
            return source.replace(old, new)
        case {"old": str(old), "new": str()}:
            raise _Misuse(f"{one_line(old, 80)!r} is there {source.count(old)} times, not once")
    raise _Misuse('an edit is {"old": "...", "new": "..."}')


def _offset(call: Call) -> int:
    offset = str(call.get("offset") or 0)
    if not (offset.isdecimal() and len(offset) < 12):
        raise _Misuse("offset is a count of characters")
    return int(offset)
