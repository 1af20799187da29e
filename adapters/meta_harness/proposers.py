"""Proposes harnesses: with a model and tools, an external coding agent, or a tiny model.

The tiny model picks one change to a template from a short menu, or writes a sentence of advice.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial

import attrs

from flashevolve._util.markup import without_reasoning
from flashevolve._util.text import clip, one_line
from flashevolve.adapters.meta_harness.archive import (
    Archive,
    agent_prompt,
    proposer_brief,
    proposer_rules,
)
from flashevolve.adapters.meta_harness.candidates import Agent, candidate
from flashevolve.adapters.meta_harness.state import HarnessConfig
from flashevolve.adapters.meta_harness.tools import Call, Tools, tool_calls
from flashevolve.backend import Message, Reply
from flashevolve.context import Context
from flashevolve.errors import StageFailed
from flashevolve.items import Drop, Item, Outcome, Work
from flashevolve.pool import Member
from flashevolve.rows.answers import look_like_labels
from flashevolve.tasks.reflection import FIRST_LIMIT, ask_within, size_of
from flashevolve.usercode import in_process
from flashevolve.values import Json

_LEAST_SHARE = 600
_OLD_RESULT = 300


class Conversation:
    """Keeps turns within what the server accepts, by cutting old results and then old turns."""

    def __init__(self, rules: str, brief: str) -> None:
        self.limit = FIRST_LIMIT
        self._rules, self._brief = rules, brief
        self._turns: list[tuple[str, str]] = []

    def add(self, said: str, result: str) -> None:
        self._turns.append((said or "(nothing)", result))

    async def ask(self, ctx: Context) -> Reply:
        _, reply, self.limit = await ask_within(ctx, "reflection", self._messages, self.limit)
        return reply

    def _messages(self, limit: int) -> list[Message]:
        turns = list(self._turns)
        for index, (said, result) in enumerate(turns[:-1]):
            if size_of(self._written(self._brief, turns)) > limit:
                turns[index] = said, clip(result, _OLD_RESULT)
        while len(turns) > 1 and size_of(self._written(self._brief, turns)) > limit:
            del turns[0]
        if size_of(messages := self._written(self._brief, turns)) <= limit:
            return messages
        share = max(_LEAST_SHARE, limit // (1 + 2 * len(turns)))
        turns = [(clip(said, share), clip(result, share)) for said, result in turns]
        return self._written(clip(self._brief, share), turns)

    def _written(self, brief: str, turns: list[tuple[str, str]]) -> list[Message]:
        roles = ["system", "user", *["assistant", "user"] * len(turns)]
        texts = [self._rules, brief, *(text for turn in turns for text in turn)]
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


# A model with tools


_MAX_IDLE_TURNS = 3
_CALLS_PER_TURN = 8
_MAX_RESULT, _MAX_NEWS = 12_000, 3_000


@attrs.frozen
class ProposeWithTools:
    """Holds one conversation with the model, which hears of new scores between turns."""

    config: HarnessConfig

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        config = self.config
        tools = Tools(config, ctx, Archive.now(ctx, config.task))
        brief = proposer_brief(config, tools.archive, item.data["iteration"])
        conversation = Conversation(
            proposer_rules(config.hinted(ctx)), f"{brief} {_left(config.max_turns)}"
        )
        idle = 0
        for left in reversed(range(config.max_turns)):
            reply = await conversation.ask(ctx)
            calls = tool_calls(reply)
            results = await _results(tools, calls, conversation.limit)
            if not calls:
                ctx.report_bad_reply("malformed", f"the proposer's turn: {_problem(reply, calls)}")
            idle = 0 if calls else idle + 1
            if tools.done or not left or idle == _MAX_IDLE_TURNS:
                break
            notes = [*results, _problem(reply, calls), self._news(ctx, tools), _left(left)]
            conversation.add(
                without_reasoning(reply.text).strip(), "\n\n".join(filter(None, notes))
            )
        if not tools.submitted:
            ending = _problem(reply, calls) or one_line(results[-1], 200)
            raise StageFailed(f"the proposer submitted no harness. Its last turn: {ending}")
        return tools.submitted

    def _news(self, ctx: Context, tools: Tools) -> str:
        earlier, tools.archive = tools.archive, Archive.now(ctx, self.config.task)
        news = tools.archive.news_since(earlier)
        return news and f"New in the archive:\n{clip(news, _MAX_NEWS)}"


async def _results(tools: Tools, calls: Sequence[Call], limit: int) -> list[str]:
    results = []
    room = min(_MAX_RESULT, limit // (2 + 2 * min(len(calls), _CALLS_PER_TURN)))
    for number, call in enumerate(calls):
        if tools.done:
            break
        if number < _CALLS_PER_TURN or call["tool"] == "submit":
            results.append(f"[{one_line(call['tool'], 20)}] {await tools.use(call, room)}")
        elif number == _CALLS_PER_TURN:
            results.append(f"Only {_CALLS_PER_TURN} calls run in one turn.")
    return results


def _problem(reply: Reply, calls: Sequence[Call]) -> str:
    if reply.finish == "length":
        return "The reply was cut off at the token limit. It must be shorter, or the limit higher."
    if not calls:
        return f'The reply had no tool call, such as {{"tool": "list"}}. {reply.note}'.strip()
    return ""


def _left(turns: int) -> str:
    return "This is your last turn: submit now." if turns == 1 else f"You have {turns} turns."


# An external coding agent


@attrs.frozen
class ProposeByAgent:
    config: HarnessConfig
    agent: Agent

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        archive = Archive.now(ctx, self.config.task)
        prompt = agent_prompt(self.config.hinted(ctx), archive, item.data["iteration"])
        run = in_process(self.agent.run, archive.files)
        listed = await ctx.call(run, prompt, self.config.candidates)
        return [candidate(x["source"], x, archive.member(x.get("base"))) for x in listed]


# A tiny model, which can neither use tools nor write a class


DEFAULTS: Mapping[str, Json] = {"advice": "", "examples": 0, "choice": "similar", "snap": False}

_BODY = '''

def words(text):
    return set(re.findall(r"\\w+", text.lower()))


class Assembled(Harness):
    def __init__(self, llm):
        super().__init__(llm)
        self.rows = []

    def learn_from_batch(self, batch):
        rows = ([record["input"][:400], record["answer"]] for record in batch)
        self.rows += [row for row in rows if row not in self.rows]

    def examples(self, text):
        """The most similar come last. CHOICE "varied" takes one for each answer."""
        asked, seen = words(text), [words(row[0]) for row in self.rows]
        uses = Counter(word for each in seen for word in each)
        likeness = [
            math.fsum(math.log(len(seen) / uses[word]) for word in asked & each) for each in seen
        ]
        ranked = [self.rows[n] for n in sorted(range(len(seen)), key=lambda n: -likeness[n])]
        if CHOICE == "varied":
            firsts = {}
            for row in ranked:
                firsts.setdefault(row[1], row)
            ranked = list(firsts.values())
        return ranked[:EXAMPLES][::-1]

    def predict(self, text):
        shown = [f"Input: {x}\\nAnswer: {y}" for x, y in (self.examples(text) if EXAMPLES else ())]
        parts = [f"{INSTRUCTION} {ADVICE}".strip(), *shown, f"Input: {text}\\nAnswer:"]
        reply = self.call_llm("\\n\\n".join(parts)).strip()
        return self.nearest_answer(reply) if SNAP and self.rows else reply

    def nearest_answer(self, reply):
        known, reply = sorted({row[1] for row in self.rows}), reply.lower()
        if named := [each for each in known if each.lower() in reply]:
            return min(named, key=lambda each: (reply.index(each.lower()), -len(each)))
        return max(known, key=lambda each: SequenceMatcher(None, each.lower(), reply).ratio())
'''

_IMPORTS = (
    "import math\nimport re\nfrom collections import Counter\nfrom difflib import SequenceMatcher"
)


def assembled(instruction: str, settings: Mapping[str, Json]) -> str:
    constants = {"instruction": instruction, **settings}
    lines = "".join(f"{name.upper()} = {value!r}\n" for name, value in constants.items())
    return f"{_IMPORTS}\n\n{lines}{_BODY}"


_ADVISE = "Add a sentence of advice"
_SNAP = "Turn the reply into the nearest allowed answer"
_CHANGES: dict[str, Mapping[str, Json]] = {
    "Show the most similar solved example": {"examples": 1, "choice": "similar"},
    "Show three similar solved examples": {"examples": 3, "choice": "similar"},
    "Show six similar solved examples": {"examples": 6, "choice": "similar"},
    "Show four examples with different answers": {"examples": 4, "choice": "varied"},
    "Show no examples": {"examples": 0, "choice": "similar"},
    _SNAP: {"snap": True},
}
_TEMPERATURE = 0.8
_CHOICE_TOKENS, _ADVICE_TOKENS = 16, 40


@attrs.frozen
class ProposeCompactly:
    config: HarnessConfig

    async def __call__(self, ctx: Context, item: Item) -> Outcome:
        archive = Archive.now(ctx, self.config.task)
        made = await ctx.map(partial(self._one, archive), range(self.config.candidates))
        return [work for work in made if work] or Drop("the model chose no change")

    async def _one(self, archive: Archive, ctx: Context, _: int) -> Work | None:
        if (idea := await self._choose(ctx, archive)) is None:
            return None
        change = _CHANGES.get(idea) or await self._advise(ctx)
        return changed(self.config, archive, idea, change) if change else None

    async def _choose(self, ctx: Context, archive: Archive) -> str | None:
        task = self.config.task
        labels = look_like_labels([task.shown(row)["answer"] for row in task.train])
        menu = [_ADVISE] + [
            idea
            for idea, change in _CHANGES.items()
            if (labels or idea != _SNAP) and changed(self.config, archive, idea, change)
        ]
        if len(menu) == 1:
            return _ADVISE
        ctx.random.shuffle(menu)  # a tiny model favours one place on a list
        options = "".join(f"{number}. {idea}\n" for number, idea in enumerate(menu, 1))
        prompt = (
            f"{self._mistakes(ctx, _base(archive))}\nWhich change would help it most?\n{options}"
            f"Reply with one number from 1 to {len(menu)}."
        )
        reply = await self._ask(ctx, prompt, _CHOICE_TOKENS)
        named = (idea for idea in menu if idea.lower() in reply.lower())
        numbered = (menu[int(n) - 1] for n in re.findall(rf"\b[1-{len(menu)}]\b", reply))
        return next(named, None) or next(numbered, None)

    def _mistakes(self, ctx: Context, base: Member) -> str:
        failed = [row for row, score in base.scores.items() if score < 1]
        lines = [
            f"It said {one_line(base.data['answers'][row], 60)!r}, and the answer was "
            f"{one_line(self.config.task.shown(self.config.task.val[row])['answer'], 60)!r}.\n"
            for row in ctx.random.sample(failed, min(2, len(failed)))
        ]
        return f"A model scores {base.mean:.0%} on a task.\n{''.join(lines)}"

    async def _advise(self, ctx: Context) -> Mapping[str, Json] | None:
        row = self.config.task.shown(ctx.random.choice(self.config.task.train))
        prompt = (
            f"Task: {one_line(self.config.instruction, 300)}\n"
            f"Input: {one_line(row['input'], 300)}\nAnswer: {one_line(row['answer'], 60)}\n\n"
            "Write one short sentence of general advice for doing this task well."
            + f" {ctx.hint_after(self.config.hint)}".rstrip()
        )
        sentence = re.match(r"[^.!?]{12,}[.!?]", await self._ask(ctx, prompt, _ADVICE_TOKENS))
        return sentence and {"advice": one_line(sentence[0].strip('"'), 300)}

    async def _ask(self, ctx: Context, prompt: str, most: int) -> str:
        reply = await ctx.complete("reflection", prompt, max_tokens=most, temperature=_TEMPERATURE)
        return without_reasoning(reply.text).strip()


def changed(
    config: HarnessConfig, archive: Archive, idea: str, change: Mapping[str, Json]
) -> Work | None:
    """Make a change to the best harness that has settings. Return None if that is not new."""
    base = _base(archive)
    settings = {**base.data.get("settings", DEFAULTS), **change}
    source = assembled(config.instruction, settings)
    if settings == DEFAULTS or archive.holds(source):
        return None
    features = (feature for feature in ("snap", "advice") if settings[feature])
    name = "-".join([str(settings["examples"]), settings["choice"], *features])
    claims = {"name": name, "hypothesis": idea}
    return candidate(source, claims, base, settings=settings, change=change)


def _base(archive: Archive) -> Member:
    first, *others = archive.pool.confirmed
    members = [first, *(each for each in others if "settings" in each.data)]
    return max(members, key=lambda each: (each.mean, each.tiebreak))
