"""Who descends from whom, and what each member changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from flashevolve._util import text
from flashevolve.history.result_format import ResultFormat, is_passing, is_unscored
from flashevolve.pool import Member
from flashevolve.report import axes
from flashevolve.report.diffs import artifact_text, diff
from flashevolve.report.markup import Content, Html, fitting, note, tag
from flashevolve.report.run import Run

_MAX_MEMBERS = 300
_MAX_LABELS = 30
_MAX_SEED = 20_000  # characters


def lineage(run: Run, anchor: str, room: int) -> Iterator[Content]:
    members = _condensed(run)
    line = ancestry(run) & {member.serial for member in members}
    ranked = sorted(members, key=lambda m: (m.serial not in line, m.provisional, -m.mean))
    entries = fitting((_entry(run, m, anchor, line) for m in ranked[:_MAX_MEMBERS]), room)
    shown = sorted(zip(ranked, entries, strict=False), key=lambda pair: pair[0].serial)
    if len(scored := [member for member, _ in shown if member.scores]) > 1:
        yield _tree(scored, anchor, line, run.result_format)
    yield tag("div.card.list", (entry for _, entry in shown))
    if len(shown) < len(members):
        yield note(
            f"Left out: {len(members) - len(shown):,} of {len(members):,} members. The winner's "
            "line comes first, then the top scores. ",
            tag("code", "flashevolve export --history"),
            " has every text.",
        )


def _condensed(run: Run) -> list[Member]:
    """Return the members less the amendments between checkpoints, linking across those."""
    pool, kept = run.result.pool, []
    passed: dict[int, tuple[int, ...]] = {}
    for member in run.members:
        parents = tuple(each for parent in member.parents for each in passed.get(parent, [parent]))
        if is_passing(member, pool):
            passed[member.serial] = parents
        else:
            kept.append(attrs.evolve(member, parents=parents))
    return kept


def ancestry(run: Run) -> set[int]:
    """Return the serials of the best member and its ancestors."""
    known = {member.serial: member for member in run.members}
    line, unvisited = set(), [run.best.serial]
    while unvisited:
        if (serial := unvisited.pop()) in known and serial not in line:
            line.add(serial)
            unvisited += known[serial].parents
    return line


def member_of(run: Run, serial: int) -> Member | None:
    """Return a member, or None: a fork may lack a parent that its members name."""
    try:
        return run.result.pool[serial]
    except KeyError:
        return None


def _tree(members: Sequence[Member], anchor: str, line: set[int], form: ResultFormat) -> Html:
    x = axes.Axis(-0.5, len(members) - 0.5)
    y = axes.score_axis([member.mean for member in members], form.shown)
    places = {m.serial: (x.place(n), y.place(m.mean)) for n, m in enumerate(members)}
    edges = (
        _edge(places[parent], places[member.serial], member.serial in line)
        for member in members
        for parent in member.parents
        if parent in places
    )
    labelled = len(members) <= _MAX_LABELS
    nodes = (_node(m, places[m.serial], anchor, m.serial in line, labelled, form) for m in members)
    keys = [("c0", "the winner's line")]
    keys += [("other", "other members")] * any(member.serial not in line for member in members)
    keys += [("other.hollow", "partly scored")] * any(member.provisional for member in members)
    return tag(
        "figure.card.tree",
        tag("figcaption", "Validation score of each member, in order of joining"),
        axes.plot(x, y, "Members, linked to their parents", axes.stretched(edges), nodes),
        axes.legend(keys),
    )


def _edge(start: tuple[float, float], end: tuple[float, float], winning: bool) -> Html:
    (x1, y1), (x2, y2) = start, end
    middle = round((x1 + x2) / 2, 2)
    kind = "c0" if winning else "other"
    return tag(f"path.line.{kind}", d=f"M{x1} {y1}C{middle} {y1} {middle} {y2} {x2} {y2}")


def _node(
    member: Member,
    place: tuple[float, float],
    anchor: str,
    winning: bool,
    labelled: bool,
    form: ResultFormat,
) -> Html:
    x, y = (f"{value}%" for value in place)
    return tag(
        f"a.node.{'c0' if winning else 'other'}" + ".hollow" * member.provisional,
        tag("title", f"member {member.serial}: {text.score(form.shown(member.mean))}"),
        tag("circle", cx=x, cy=y, r=10 if labelled else 4),
        tag("text", str(member.serial), x=x, y=y) if labelled else None,
        href=f"#{anchor}-member-{member.serial}",
    )


def _entry(run: Run, member: Member, anchor: str, line: set[int]) -> Html:
    parents = [found for serial in member.parents if (found := member_of(run, serial))]
    changes = [
        (tag("h4", f"Against member {parent.serial}"), diff(parent.artifact, member.artifact))
        for parent in parents
    ]
    summary = tag(
        "summary",
        tag("b", f"Member {member.serial}"),
        tag("span.figure", run.shown(member.mean if member.scores else None)),
        tag("span.aside", _origin(run, member, parents)),
        (tag(f"span.badge.{badge}", badge) for badge in _badges(run, member)),
    )
    body = changes or artifact_text(member.artifact, _MAX_SEED)
    opened = member.serial == run.best.serial or (member.serial in line and len(line) <= 6)
    return tag(
        "details",
        summary,
        tag("div.body", body, id=f"{anchor}-member-{member.serial}"),
        open="" if opened else None,
    )


def _origin(run: Run, member: Member, parents: Sequence[Member]) -> str:
    facts = []
    if parents:
        facts.append(f"from {' and '.join(str(parent.serial) for parent in parents)}")
    if member.parents != run.result.pool[member.serial].parents:
        facts.append(text.count(member.serial - member.parents[0], "amendment"))
    if is_unscored(member):
        facts.append("not scored")
    elif member.provisional or run.result_format.online:
        facts.append(f"scored on {text.count(len(member.scores), 'row')}")
    elif full := [parent.mean for parent in parents if not parent.provisional]:
        facts.append(text.gain(run.result_format.shown_change(member.mean - max(full))))
    if member.serial in run.items:
        facts.append(f"item {run.items[member.serial]}")
    return " · ".join(facts)


def _badges(run: Run, member: Member) -> Iterator[str]:
    story = run.stories.get(run.items.get(member.serial, -1))
    if member.serial == run.seed.serial:
        yield "seed"
    elif story is None:
        yield "inherited"
    elif story.sources:
        yield "repair"
    if member.serial not in run.result.pool:
        yield "retracted"
    elif member.provisional and not is_unscored(member):
        yield "provisional"
    elif member.serial == run.best.serial and not (member.provisional or run.result_format.online):
        yield "best"
