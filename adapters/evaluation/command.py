"""`flashevolve eval`: its flags, its summary, its JUnit report and its exit codes."""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import attrs

from flashevolve import data
from flashevolve._util import text as words
from flashevolve._util.text import one_line, visible
from flashevolve.adapters.commands import EVAL
from flashevolve.adapters.evaluation.api import (
    EvalResult,
    RowScore,
    VariantScore,
    gate_notes,
    plan,
    read,
)
from flashevolve.budget import Budget, Usage
from flashevolve.cli import dry_run, flags, inputs, summary
from flashevolve.cli import dry_run as estimate
from flashevolve.cli.command import Answer
from flashevolve.cli.flags import DEFAULT_MODEL, number, price, text
from flashevolve.cli.running import drive, new_job
from flashevolve.errors import ConfigError, FlashEvolveError
from flashevolve.history.history import History
from flashevolve.history.result_format import RunInfo
from flashevolve.log.files import save
from flashevolve.models.model import Model
from flashevolve.pool import Artifact
from flashevolve.result import Result
from flashevolve.rows.prompt_files import PromptFile
from flashevolve.rows.row import together
from flashevolve.rows.tools import tools_of
from flashevolve.runtime.job import Job
from flashevolve.scoring import teacher
from flashevolve.scoring.evaluation import Evaluation
from flashevolve.tasks.task import PromptTask
from flashevolve.values import Json

_NAME = "flashevolve eval"
MARK = f'<testsuites name="{_NAME}"'.encode()


def as_junit(fields: dict[str, Json]) -> bytes:
    """Return a case for each condition of the gate and for each row, from an evaluation's JSON.

    A row fails only if it counts against a condition that failed, so that the report is red
    exactly when the exit code is. An evaluation that did not finish has one case, with an error.
    """
    root = Element("testsuites", name=_NAME, time=f"{fields.get('seconds') or 0:.3f}")
    gate = SubElement(root, "testsuite", name="gate", time="0")
    if fields.get("passed") is None:
        case = SubElement(gate, "testcase", classname="gate", name="every row is scored", time="0")
        SubElement(case, "error", message=_text(fields["error"]))
    else:
        blamed: set[int] = set()
        for check in fields["checks"]:
            case = SubElement(gate, "testcase", classname="gate", name=check["name"], time="0")
            _say(case, check["message"], check["message"], failed=not check["passed"])
            blamed.update(() if check["passed"] else check["rows"])
        suite = SubElement(root, "testsuite", name="rows", time=root.attrib["time"])
        _add_rows(suite, fields["candidate"]["rows"], blamed)
    for element in (root, *root):
        for name, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(name, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return xml + b"\n"


def _add_rows(suite: Element, rows: list[Json], blamed: set[int]) -> None:
    for row in rows:
        name = _text(f"{row['place']}: {one_line(row['input'], 60)}")
        time = f"{row['seconds']:.3f}"
        case = SubElement(suite, "testcase", classname="rows", name=name, time=time)
        score = "none" if row["score"] is None else f"{row['score']:g}"
        detail = f"Score: {score}\nReply: {row['reply']}\nFeedback: {row['feedback']}"
        message = "got no verdict" if row["score"] is None else f"scored {score}"
        _say(case, message, detail, failed=row["index"] in blamed)


def _say(case: Element, message: str, detail: str, *, failed: bool) -> None:
    if failed:
        SubElement(case, "failure", message=_text(message)).text = _text(detail)
    else:
        SubElement(case, "system-out").text = _text(detail)


def _text(text: str) -> str:
    """Spell out the characters that XML cannot hold."""
    return re.sub("[\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], visible(text))


_MOST_ROWS, _WIDTH = 5, 100
_JSON_MARK = b'{\n  "passed": '
_UNSCORED = ("passed", "mean", "checks", "score_range", "comparison", "candidate", "baseline")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_data_flags(parser, required=True)
    twice = "give a second to compare them"
    for flag, metavar, kind, summarized in (
        ("--prompt-file", "FILE", Path, f"the prompt to score; {twice}"),
        ("--prompt", "TEXT", text, "the same, as text"),
    ):
        add(flag, dest="prompts", action="append", type=kind, metavar=metavar, help=summarized)
    add("--tools", type=Path, metavar="FILE", help="tools to offer with every row")
    add("--min-score", type=number, metavar="X", help="exit with 1 if the mean is worse than this")
    add("--fail-if-worse", action="store_true", help="exit with 1 if the second is clearly worse")
    add("--junit", type=Path, metavar="FILE", help="write JUnit XML, for CI")
    add("-o", "--output", type=Path, metavar="FILE", help="write the JSON to a file")
    add("--dry-run", action="store_true", help="show what would be run, and call no model")
    add("--run-dir", metavar="DIR", help="where to keep the log; the same one resumes")
    flags.add_budget(parser)
    flags.add_model_flags(parser, DEFAULT_MODEL, roles=("task", "judge"), model_action="append")
    of_two = "of the first of two models; --price is the second's"
    add("--baseline-price", type=price, metavar="IN,OUT", help=of_two)
    flags.add_code_flags(parser)
    parser.epilog = (
        "exit codes: 0 passed, 1 failed the gate, 2 bad input, 3 could not score every row"
    )


def run(options: argparse.Namespace) -> Answer:
    if options.dry_run:
        with dry_run.no_bytecode():
            return _preview(*_planned(options))
    # Written first, so that a crash cannot leave an earlier pass behind.
    _write(options, _failure(EVAL.error_status, "the evaluation did not finish").fields)
    try:
        job, dataset = _planned(options)
        inputs.describe(dataset, str(RunInfo.of(job.notes).metric), f"{len(dataset.val):,}")
        answer = drive(job, searching=False)
    except FlashEvolveError as error:
        answer = _failure(2 if isinstance(error, ConfigError) else EVAL.error_status, str(error))
    _write(options, answer.fields)
    return answer


def _failure(status: int, error: str) -> Answer:
    return Answer("", {**dict.fromkeys(_UNSCORED), "error": error}, status, f"error: {error}")


def _planned(options: argparse.Namespace) -> tuple[Job, data.Dataset]:
    given = options.prompts or []
    loaded = [
        inputs.read_prompt(str(each))
        if isinstance(each, Path)
        else ({"prompt": inputs.typed_prompt(each)}, None)
        for each in given
    ]
    prompts, files = [prompt for prompt, _ in loaded], [file for _, file in loaded]
    of_tools = inputs.read_tools_file(str(options.tools)) if options.tools else None
    tools = inputs.offered_tools(*files, of_tools)
    scoring = inputs.Scoring.of(options)
    if options.teacher_model:
        inputs.without_answers(options)
    more = {"tools": tools, "strict": any(files), "split": False}
    more["is_jinja"] = any(file.is_jinja for file in files if file)
    dataset = inputs.load(options, scoring, together(prompts), **more)
    if not (prompts or dataset.system_prompt or any(map(tools_of, dataset.val))):
        raise ConfigError("name the prompt to score, with --prompt-file FILE or --prompt TEXT")
    prompts, dear = prompts or [{"prompt": dataset.system_prompt}], None
    if options.teacher_model:  # of two prompts, the first is the one in use
        model = inputs.as_in_production(Model(options.teacher_model), next(iter(files), None))
        dear = teacher.Teacher(
            inputs.teacher_model(options, model, options.model and options.model[-1]),
            prompts[0],
            scoring.schema,
            flags.budget_asked(options).usage,
            flags.run_dir(options),
            needs_all=True,
        )
    return inputs.planned(options, scoring, dataset, dear, functools.partial(_job, prompts, files))


def _job(
    prompts: Sequence[Artifact],
    files: Sequence[PromptFile | None],
    options: argparse.Namespace,
    scored: inputs.Scored,
) -> tuple[Job, data.Dataset]:
    dataset, metric, given = scored.dataset, scored.metric, options.prompts or []
    sources = options.model or [DEFAULT_MODEL]
    tasks = [inputs.suited(Model(source), metric) for source in sources]
    if any(file and file.contents.settings for file in files):  # each variant has its own
        pairs = [(tasks[0], files[0]), (tasks[-1], files[-1])]
        if (variants := max(len(tasks), len(files))) <= len(pairs):
            tasks = list(itertools.starmap(inputs.as_in_production, pairs[:variants]))
    tasks = [flags.with_settings({"task": task}, options)["task"] for task in tasks]
    if len(set(sources)) > 1:
        tasks[0] = attrs.evolve(tasks[0], price=options.baseline_price)
    workflow, roles = plan(dataset.val, prompts, tasks, metric)
    models = {"task": tasks[-1], **({"baseline": tasks[0]} if "baseline" in roles else {})}
    if "judge" in roles:
        source = options.judge_model or sources[0]
        prices = {task.source: task.price for task in tasks}
        judge = {"judge": Model(source, price=prices.get(source))}
        unpriced = argparse.Namespace(**{**vars(options), "price": None})  # it is the task's
        models |= flags.with_settings(judge, unpriced)
    names = _names(given, sources, has_teacher=bool(options.teacher_model))
    notes = gate_notes(workflow, names, options.min_score, options.fail_if_worse)
    notes |= {"metric": scored.metric_name, "places": list(map(dataset.place_of, dataset.val))}
    notes |= scored.notes
    job = new_job(options, workflow, models, notes, default=Budget())
    dry_run.require_tools(job, dataset.val)
    return job, dataset


def _names(prompts: Sequence[Path | str], models: Sequence[str], *, has_teacher: bool) -> list[str]:
    """Name each variant by what sets it apart from the other, or from the teacher."""
    labels = [
        str(each) if isinstance(each, Path) else f'"{one_line(each, 24)}"' for each in prompts
    ]
    differing = [each for each in (labels, models) if len(each) > 1]
    names = [" on ".join(parts) for parts in zip(*differing, strict=True)]
    if len(names) > len(set(names)):
        return [f"{name} ({place})" for place, name in enumerate(names, 1)]
    return names or (list(models) if has_teacher else labels) or ["the prompt"]


def _preview(job: Job, dataset: data.Dataset) -> Answer:
    workflow = job.workflow
    assert isinstance(workflow, Evaluation) and isinstance(workflow.task, PromptTask)
    task = attrs.evolve(workflow.task, val=workflow.task.val[:1])
    calls = workflow.variants * len(dataset.val)
    lines = [("Metric calls", f"{calls:,}, {estimate.usage(job, dataset.val, calls)}")]
    metric = workflow.task.metric or workflow.task.evaluator
    return dry_run.preview(job, dataset, metric, Evaluation(seed=workflow.seed, task=task), lines)


def _write(options: argparse.Namespace, fields: dict[str, Json]) -> None:
    if options.junit:
        content = as_junit(fields)
        _save(options.junit, "--junit", content, MARK)
    if options.output:
        _save(options.output, "-o", f"{json.dumps(fields, indent=2)}\n".encode(), _JSON_MARK)


def _save(path: Path, flag: str, content: bytes, mark: bytes) -> None:
    save(path.expanduser(), content, lambda old: mark in old[:200], flag)


def summarize(result: Result, notes: Json) -> Answer:
    """Summarize an evaluation, finished or not. Only a failed gate has the exit code 1."""
    found = read(result, notes, History(result.run_dir).events()) if result.run_dir else None
    totals, ending = (
        summary.totals(result),
        [*summary.spending(result), *summary.stop(result, notes)],
    )
    if found is None:
        error = totals.pop("error") or "the evaluation stopped before it had scored every row"
        failure = _failure(EVAL.error_status, error)
        return failure._replace(text=summary.table(ending), fields={**failure.fields, **totals})
    opening = [f"{'Passed' if c.passed else 'Failed'}: {c.message}" for c in found.checks]
    paragraphs = [
        "\n".join(
            textwrap.fill(each, _WIDTH)
            for each in (*opening, found.closeness, found.verdict)
            if each
        ),
        summary.table(_scores(found, notes)),
        *_row_lists(found),
        summary.table(line for line in ending if line[0] != "Stopped"),
    ]
    status = 0 if found.passed else 1 if found.is_complete else EVAL.error_status
    return Answer("\n\n".join(filter(None, paragraphs)), {**found.as_json(), **totals}, status)


def _scores(found: EvalResult, notes: Json) -> Iterator[summary.Line]:
    rows = len(found.candidate.rows)
    variants = [found.baseline, found.candidate] if found.baseline else [found.candidate]
    yield from summary.labelled("Score", (_score(each) for each in variants))
    if breakdown := found.candidate.breakdown:
        first = found.baseline.breakdown if found.baseline else None
        for heading, texts in breakdown.lines(first, "the first").items():
            yield from summary.labelled(heading, texts)
    yield from summary.labelled("No verdict", (_unscored(x) for x in variants if x.unscored))
    calls = [_per_call(x.call, x.name) for x in variants if x.tokens]
    if teaching := found.teaching:
        yield "Teacher", teaching.describe()
        calls.append(_per_call(teaching.call, f"{teaching.name}, the teacher"))
    yield from summary.labelled("Per call", calls)
    scale = found.form.score_range
    ends = ", from {:g}, the worst, to {:g}".format(*scale) if scale else ""
    yield "Metric", f"{notes.get('metric', 'as given')}{ends}, on {words.count(rows, 'row')}"


def _score(scored: VariantScore) -> str:
    low, high = scored.interval
    return f"{scored.mean:.3f} (95%: {low:.3f} to {high:.3f})  {scored.name}"


def _unscored(scored: VariantScore) -> str:
    return f"{words.count(len(scored.unscored), 'row')}, left out of the score  {scored.name}"


def _per_call(call: Usage, name: str) -> str:
    price = f", ${words.money(1000 * call.cost)} for 1,000 calls" if call.cost else ""
    return f"{call.tokens:,.0f} tokens{price}  {name}"


def _row_lists(found: EvalResult) -> Iterator[str]:
    lists = {"Worst rows": found.candidate.worst}
    if found.comparison:
        lists = {"Broken": found.comparison.broken, "Fixed": found.comparison.fixed}
    for title, indices in lists.items():
        shown = indices[:_MOST_ROWS]
        part = f"{len(shown)} of " if len(indices) > len(shown) else ""
        lines = [f"{title} ({part}{len(indices):,}){':' if shown else ''}"]
        for index in shown:
            before = found.baseline.rows[index] if found.baseline else None
            lines += _row_lines(found.candidate.rows[index], before)
        yield "\n".join(lines) if shown or found.comparison else ""


def _row_lines(row: RowScore, before: RowScore | None) -> Iterator[str]:
    yield f"  {f'{before.score:.3g} to ' if before else ''}{row.score:.3g}  {row.place}"
    texts = {"input": row.input, "before": before and before.reply, "reply": row.reply}
    for label, shown in {**texts, "feedback": row.feedback}.items():
        if shown is not None:
            yield f"    {label:10}{one_line(shown, _WIDTH - 14)}"
