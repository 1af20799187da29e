"""What the summary says beside the scores, and what a resume asks first."""

import io
import re
from collections import Counter
from importlib import metadata
from pathlib import Path

import attrs
import editing
import pytest
import quiz
from loopback import completion

import flashevolve as fe
from flashevolve.testing import simulate

RUN = "optimize quiz.csv --model openai/m --run-dir run --search paper --max-metric-calls 70"

pytestmark = pytest.mark.usefixtures("few_topics")


def test_bad_replies_caching_and_the_held_out_cost_are_stated(text, server):
    def is_blank(body):
        return body["messages"][-1]["content"].endswith("topic 07")

    def answer(body):
        status, reply = quiz.answer(body)
        reply["usage"]["prompt_tokens_details"] = {"cached_tokens": 5}
        return status, completion("") if is_blank(body) else reply

    server.handler = answer
    out, err = text(f"{RUN} --staleness sync --price 1000,1000,100")
    assert out.startswith(("Ship it.", "Keep the seed"))
    assert "more calls for the held-out score (about" in err and "$" in err
    empty = sum(is_blank(each.body) for each in server.requests)
    assert f"Bad replies  {empty} empty" in out
    cached = 5 * (len(server.requests) - empty)
    assert f"{cached} tokens came from the cache, which saved $" in out, out
    assert float(re.search(r"saved \$(\S+)", out)[1]) == pytest.approx(cached * 9e-4, abs=0.01)


def test_scores_are_shown_on_the_users_scale(run, text):
    Path("marks.py").write_text("def errors(row, reply): return 2 if row['answer'] in reply else 8")
    result = run(f"{RUN} --metric marks.py:errors --score-range 10 2")
    assert result["best_score"] < result["seed_score"] == 8 == result["held_out"]["seed_score"]
    assert "seed 8.000" in text("show run")[0] and run("show run")["members"][0]["score"] == 8
    run("report run")
    assert "seed 8.000" in Path("run/report.html").read_text()


def test_a_damaged_held_out_log_is_scored_again(run, text):
    first = run(RUN)["held_out"]
    log = next(Path("run/held-out").glob("*/events.jsonl"))
    log.write_bytes(log.read_bytes().replace(b"no idea", b"no ideA", 1))
    for command in ("show", "report"):
        assert "held-out log is damaged" in text(f"{command} run")[1]
    assert run("show run")["held_out"] is None
    assert run("resume run")["held_out"] == first
    assert len(list(Path("run/held-out/damaged").iterdir())) == 1 and run("replay run")["agrees"]


def test_a_policy_of_the_users_own(run):
    Path("own_rule.py").write_text(
        "import dataclasses, flashevolve as fe\n"
        "class Plain:\n    def judge(self, facts): return fe.Discard('mine')\n"
        "@dataclasses.dataclass(frozen=True)\nclass Never(Plain): pass\n"
    )
    run(f"{RUN} --staleness own_rule:Never")
    run("fork run --staleness own_rule.py:Never --run-dir other --max-metric-calls 20")
    for folder in ("run", "other"):
        assert type(fe.Job.load(folder).workflow.staleness).__name__ == "Never"
    assert run("replay run")["unchecked"] == []
    for name, message in [("Plain", "dataclass"), ("Gone", "cannot load"), ("fe", "no `judge`")]:
        assert message in run(f"{RUN} --staleness own_rule:{name}", status=2)["error"]


@attrs.frozen(kw_only=True)
class Shelling(fe.Workflow):
    def unconfined(self):
        return ["the command `./agent.sh`"]

    def stages(self):
        return [fe.Stage(self.score)]

    def admit(self, state, opening):
        return None

    async def score(self, ctx, item):
        return fe.Commit({0: 1})


class Keyboard(io.StringIO):
    def isatty(self):
        return True


def test_a_folders_commands_run_only_with_consent(text, monkeypatch):
    fe.run(fe.Job(Shelling(seed={"p": "x"}), run_dir="theirs"))
    before = Path("theirs/events.jsonl").read_bytes()
    for typed in (io.StringIO("y\n"), Keyboard("\n")):
        for command in ("resume", "fork"):
            monkeypatch.setattr("sys.stdin", typed)
            _, err = text(f"{command} theirs", status=2)
            assert "`./agent.sh`" in err and "--trust" in err
    assert Path("theirs/events.jsonl").read_bytes() == before
    assert "`./agent.sh`" in text("resume theirs --trust")[1]
    monkeypatch.setattr("sys.stdin", Keyboard("yes\n"))
    text("resume theirs")


def test_the_version(text, capsys):
    with pytest.raises(SystemExit):
        text("--version")
    assert capsys.readouterr().out == f"flashevolve {metadata.version('flashevolve')}\n"


def test_the_summary_has_the_diff_and_show_has_every_edit(run, text):
    simulate(editing.editing_job()).save("run")
    out = text("show run")[0]
    assert "Edits        1 kept, 2 dropped\nKept         Refunds are billing.\n" in out
    assert "seed:\n    @@ -1 +1,2 @@\n     Sort the tickets.\n    +Refunds are billing.\n" in out
    assert re.search(r" 1  dropped  Shout.\n +Tried together with 2 other edits on 4 rows", out)
    assert "The winner does not have it" in " ".join(out.split())
    shown = run("show run")
    assert shown["edits"] == [attrs.asdict(edit) for edit in fe.History("run").edits()]
    figures = {"gain": None, "margin": None, "interval": None}
    assert shown["lessons"] == [{"component": "prompt", "text": "Refunds are billing."} | figures]
    assert [edit["status"] for edit in run("show run --at 0")["edits"]] == ["waiting"]


def test_the_summary_leaves_out_the_lines_that_did_not_change(text):
    seed = "\n".join(f"Line {n} of the prompt." for n in range(50))
    simulate(fe.Job(editing.Editing(seed={"prompt": seed}))).save("run")
    out = text("show run")[0]
    assert " Line 49 of the prompt.\n    +Refunds are billing." in out and "Line 48" not in out


def test_a_huge_diff_is_cut(text):
    simulate(editing.editing_job((("Be brief.\n" * 3000, 1.0),))).save("run")
    out = text("show run")[0]
    assert len(out) < 8000 and "more characters; see flashevolve export run]" in out


def test_the_default_search_shows_its_edits_and_says_why_it_stopped(text):
    out, _ = text("optimize quiz.csv --model openai/quiz --max-metric-calls 20000 --run-dir run")
    assert re.search(r"Edits +[1-9]\d* kept.*\nKept +\S", out) and "\n    +Use rule" in out
    why = re.search(r"Stopped +(.*)", out)[1]
    assert not why.startswith("finished")
    text("report run")
    assert f"<dt>Stopped</dt><dd>{why}</dd>" in Path("run/report.html").read_text()


def test_a_cost_that_leaves_out_a_model_says_so(text):
    line = "optimize quiz.csv --dry-run --model openai/quiz --reflection-model openai/other"
    assert "costs leave out" not in text(line)[1]
    out, err = text(f"{line} --price 0.0001,0.0001")
    assert "costs leave out openai/other. To count it, give --reflection-price" in err
    assert re.search(r"\$0\.00000\d", out)


def test_one_warning_for_each_cause_and_role_in_the_search_and_both_scorings(text, server):
    counts = Counter()

    def answer(body):
        status, reply = quiz.answer(body)
        if body["model"] == "r":
            finish = "stop" if counts["r", "length"] else "length"
        else:
            is_rude = body["messages"][-1]["content"].endswith("topic 07")
            finish = "content_filter" if is_rude else "length"
        counts[body["model"], finish] += 1
        reply["choices"][0]["finish_reason"] = finish
        return status, reply

    server.handler = answer
    out, err = text(f"{RUN} --staleness sync --reflection-model openai/r --concurrency 1")
    assert len(list(Path("run/held-out").glob("*/events.jsonl"))) == 2
    blocked, reflection, task = sorted(re.findall("warning: a reply.*", err), key=_by_cause)
    assert "task model was blocked by a content filter" in blocked and "topic 07" in blocked
    assert "reflection model was cut off" in reflection
    assert "(--reflection-reply-tokens)" in reflection
    assert "task model was cut off" in task and "(--reply-tokens)" in task
    assert f" {counts['m', 'content_filter']} filtered" in out
    assert re.search(rf" {counts['m', 'length'] + 1} cut off.*\n +A row's answer is still", out)


def _by_cause(warning):
    return "cut off" in warning, warning
