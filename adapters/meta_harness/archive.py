"""Presents every harness so far, with its scores and traces, as a tree of text files."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator

import attrs

from flashevolve._util.text import one_line
from flashevolve.adapters.meta_harness.candidates import SOURCE, Notes, name_of, slug
from flashevolve.adapters.meta_harness.state import Failure, Search, frontier
from flashevolve.adapters.meta_harness.task import Task
from flashevolve.context import Context
from flashevolve.pool import Member, Pool


@attrs.frozen(slots=False)
class Archive:
    """What a proposer may read: harnesses, their traces and the training rows, but no test row."""

    pool: Pool
    search: Search
    task: Task

    @classmethod
    def now(cls, ctx: Context, task: Task) -> Archive:
        return cls(ctx.pool(), ctx.state(), task)

    @functools.cached_property
    def files(self) -> dict[str, str]:
        rows = map(self.task.shown, self.task.train)
        files = {"index.txt": self.index()}
        for member in reversed(self.pool.confirmed):
            files.update(self._files_of(member))
        for failure in reversed(self.search.failures):
            folder = f"failed/{_failure_name(failure)}"
            files[f"{folder}/harness.py"] = failure["source"]
            files[f"{folder}/error.txt"] = f"{_notes(failure)}error: {failure['error']}\n"
        files["train.jsonl"] = _lines(json.dumps(row, ensure_ascii=False) for row in rows)
        return files

    def index(self, most: int | None = None) -> str:
        """List the frontier, and the newest `most` of each other kind."""
        best = frontier(self.pool)
        serials = {member.serial for member in best}
        others = [each for each in self.pool.confirmed if each.serial not in serials]
        sections = {
            "The frontier": [scored_line(each) for each in best],
            "Other harnesses": [scored_line(each) for each in others[::-1][:most]],
            "Failed": [_failed_line(each) for each in self.search.failures[::-1][:most]],
            "Being scored now": [
                f"{item.data['name']}: {one_line(item.data['hypothesis'], 160)}"
                for item in list(self.search.under_way.values())[::-1][:most]
            ],
        }
        return "\n".join(f"{title}:\n{_lines(lines)}" for title, lines in sections.items() if lines)

    def news_since(self, earlier: Archive) -> str:
        scored = self.pool.confirmed[len(earlier.pool.confirmed) :]
        failed = self.search.failures[len(earlier.search.failures) :]
        return _lines([*map(scored_line, scored), *map(_failed_line, failed)])

    def member(self, name: object) -> Member | None:
        """Find a harness by its full name, its folder, its number, or its short name."""
        wanted = str(name).removeprefix("harnesses/").partition("/")[0]
        for member in reversed(self.pool.confirmed):
            numbers = (name_of(member), str(member.serial), f"{member.serial:03}")
            if wanted in numbers or (name and slug(wanted) == member.data["name"]):
                return member
        return None

    def holds(self, source: str) -> bool:
        artifacts = [each.artifact for each in self.pool.members]
        waiting = [item.artifact for item in self.search.under_way.values()]
        failed = (each["source"] for each in self.search.failures)
        return {SOURCE: source} in (*artifacts, *waiting) or source in failed

    def _files_of(self, member: Member) -> Iterator[tuple[str, str]]:
        folder, data = f"harnesses/{name_of(member)}", member.data
        facts = {
            "score": f"{member.mean:.4f}",
            **{
                f"score on {name}": f"{mean:.4f}" for name, mean in data["datasets"].items() if name
            },
            "context cost": f"{data['cost']:g} characters a row",
            "model calls in training": data["training_calls"],
            "base": ", ".join(name_of(self.pool[each]) for each in member.parents) or "none",
            "wrong rows": " ".join(str(row) for row, score in member.scores.items() if score < 1),
        }
        summary = _notes(data) + _lines(f"{name}: {fact}" for name, fact in facts.items())
        yield f"{folder}/harness.py", member.artifact[SOURCE]
        yield f"{folder}/summary.txt", summary
        yield f"{folder}/traces.txt", data["traces"]
        if data["training_traces"]:
            yield f"{folder}/training.txt", data["training_traces"]


def scored_line(member: Member) -> str:
    figures = f"score {member.mean:.3f}, cost {member.data['cost']:g}"
    return f"harnesses/{name_of(member)}: {figures}. {one_line(member.data['hypothesis'], 160)}"


def _failure_name(failure: Failure) -> str:
    return f"{failure['item']:03}-{failure['name']}"


def _failed_line(failure: Failure) -> str:
    return f"failed/{_failure_name(failure)}: {one_line(failure['error'], 300)}"


def _notes(notes: Notes) -> str:
    texts = {**notes, "tags": " ".join(notes["tags"])}
    shown = ("kind", "hypothesis", "findings", "tags")
    return _lines(f"{name}: {texts[name]}" for name in shown if texts[name])


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
