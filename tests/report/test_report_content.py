"""The page says what the log says."""

import json
import re

import attrs
import editing
import lessons
import pytest
import reported
from reported import diff, page_of, parsed

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.adapters.gepa import prepare
from flashevolve.cli import main
from flashevolve.log.files import File
from flashevolve.report import charts
from flashevolve.report import page as page_module
from flashevolve.report.run import depths, merged, read
from flashevolve.testing import simulate, toy_job


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lessons")


@pytest.fixture(scope="module")
def simulation(folder):
    return reported.with_held_out(folder, lessons.rows(40))


@pytest.fixture(scope="module")
def page(folder, simulation):
    assert main(["report", str(folder)]) == 0
    return parsed((folder / "report.html").read_text(encoding="utf-8"))


def solved(simulation, rows):
    return [n for n in range(rows) if f"rule-{n % 8}" in simulation.result.best["prompt"]]


def test_the_summary_has_the_winner_and_the_held_out_score(page, simulation):
    assert len(solved(simulation, 40)) == 40
    assert page.one(".winner").texts(".text") == [simulation.result.best["prompt"]]
    assert page.one(".headline").text == "Ship it"
    assert page.one(".tiles").texts("dd")[:2] == ["1.000", "95%: 0.912 to 1.000 · seed 0.000"]


def test_a_validation_gain_is_not_passed_off_as_tested(tmp_path):
    reported.saved(tmp_path, max_metric_calls=100)
    assert "flatters it" in page_of(tmp_path).one(".verdict").text


def test_the_chart_has_each_commit_at_its_time_and_tokens(folder, simulation, page):
    expected, tokens = [], 0
    for event in simulation.events:
        if isinstance(event, ev.ModelCalled):
            tokens += event.reply.prompt_tokens + event.reply.completion_tokens
        elif isinstance(event, ev.Committed):
            expected += [
                (event.time / simulation.result.seconds, tokens / simulation.result.tokens)
            ]
    for index, plot in enumerate(page.one("#score").all(".plot")):
        places = [float(dot.attributes["cx"][:-1]) / 100 for dot in plot.all("circle")]
        assert places == pytest.approx([pair[index] for pair in expected], abs=1e-3)


def test_the_timeline_has_a_bar_for_each_start_and_no_lane_holds_two(folder, simulation, page):
    assert len(page.one("#timeline").all("rect")) == len(lessons.of_type(simulation, ev.Started))
    assert page.one("#timeline").texts("b")[:3] == ["calls", "rollout", "propose"]
    assert page.one("#timeline").texts("b")[-1] == "validate"
    free_from = {}
    for span in read(folder).activity.spans:
        assert span.end >= span.start >= free_from.get((span.stage, span.worker), 0)
        free_from[span.stage, span.worker] = span.end


def test_overlap_tells_a_synchronous_run_from_another(tmp_path, folder, simulation):
    reported.saved(tmp_path, staleness="sync", max_metric_calls=100)
    assert read(tmp_path).activity.overlap() == 0
    assert read(folder).activity.overlap() > 0.3 * simulation.result.seconds


def test_arithmetic_on_intervals():
    intervals = [(4, 5), (0, 2), (1, 3)]
    assert list(merged(intervals)) == [(0, 3), (4, 5)]
    assert charts.coverage(intervals, 8, 4) == [1.5, 0.5, 0.5, 0]
    assert [depth for _, _, depth in depths(intervals)] == [1, 2, 1, 0, 1]


def test_each_member_shows_what_it_added_to_its_parent(page, simulation):
    pool = simulation.result.pool
    for member in pool.members[1:]:
        shown = page.one(f"#run-0-member-{member.serial}")
        old, new = (set(m.artifact["prompt"].split()) for m in (pool[member.parents[0]], member))
        assert new - old <= set(re.findall(r"rule-\d", " ".join(shown.texts("ins"))))
        assert shown.texts("h4") == [f"Against member {member.parents[0]}"]


def test_a_diff_marks_words_in_similar_lines_and_folds_the_rest():
    same = "".join(f"line {n}\n" for n in range(10))
    shown = parsed(
        diff({"a": f"{same}Be very brief.", "b": "x"}, {"a": f"{same}Be very kind.", "b": "x"})
    )
    assert (shown.texts("del"), shown.texts("ins")) == (["brief"], ["kind"])
    assert shown.texts(".skip") == ["6 unchanged lines"] and shown.texts(".component") == ["a"]


def test_a_huge_diff_is_cut_and_says_so():
    shown = diff({"a": "x"}, {"a": ("<" * 50_000 + "\n") * 100})
    assert len(shown) < 100_000 and "left out" in shown


def test_each_repair_shows_its_sources_and_its_result(page, simulation):
    queued = [event.item for event in lessons.of_type(simulation, ev.Queued)]
    repairs = [item for item in queued if item.sources]
    shown = page.one("#repairs").all(".pair")
    assert len(shown) == len(repairs) > 0
    for repair, entry in zip(repairs, shown, strict=True):
        before, after = entry.children
        assert re.findall(r"Item (\d+)", before.text) == [str(s.id) for s in repair.sources]
        assert "The model's reply" in after.text


def test_examples_have_their_text_and_both_replies(page):
    tested, validated = page.one("#examples").all(".list")
    assert "40 fixed, 0 broken, 0 unchanged" in tested.text and "16 fixed" in validated.text
    assert tested.all(".example")[33].texts(".text") == ["question 33 on topic 1", "wrong", "right"]


def test_a_broken_row_is_listed_as_broken(tmp_path):
    def solver(messages):
        if messages[-1]["content"] == "question 3 on topic 3":
            return "spoilt" if "rule" in messages[0]["content"] else "right"
        return lessons.solver(messages)

    reported.saved(tmp_path, task_lm=solver, max_metric_calls=150)
    broken = page_of(tmp_path).one("#examples").all("details")[0]
    assert broken.one(".badge").text == "broken"
    assert broken.texts(".text") == ["question 3 on topic 3", "right", "spoilt"]


def test_costs_add_up_to_the_runs_totals(tmp_path):
    priced = fe.Model(lessons.solver, price=(1000, 4000))
    result = reported.saved(tmp_path, task_lm=priced, max_metric_calls=150).result
    spent = read(tmp_path).activity
    for usages in (spent.by_stage.values(), spent.by_model.values()):
        assert sum(usage.sent + usage.received for usage in usages) == result.tokens
        assert sum(usage.cost for usage in usages) == pytest.approx(result.cost) and result.cost > 1
    assert sum(usage.metric_calls for usage in spent.by_stage.values()) == result.metric_calls
    assert spent.by_model["reflection"].cost == 0
    assert f"{result.cost:.2f}" in page_of(tmp_path).one("#cost").texts("td")


def test_another_workflow_killed_at_any_point(tmp_path):
    simulation = simulate(toy_job(fe.policies.Reflective(), metric_calls=80))
    for records in range(1, simulation.records, 7):
        File(tmp_path).path.write_bytes(simulation.cut(records) + b'{"crc":"torn')
        assert "Killed" in page_of(tmp_path).one("header").text
        assert main(["export", str(tmp_path), "--history"]) == 0
    assert "does not log its rows' text" in page_of(tmp_path).text


def test_a_live_run_and_a_resumed_one(tmp_path):
    job, file = toy_job(), File(tmp_path)
    cut = simulate(job).cut(40)
    file.lock()
    file.append(cut)
    assert "Still running" in page_of(tmp_path).one("header").text
    file.close()
    file.path.write_bytes(simulate(job, resume=cut).log)
    assert "marks a resume" in page_of(tmp_path).one("#timeline").text


def test_a_fork_starts_from_what_it_inherited(tmp_path, folder, simulation):
    job = fe.fork(folder, tmp_path, job=simulation._job)
    simulate(attrs.evolve(job, budget=fe.Budget(metric_calls=30))).save(tmp_path)
    page = page_of(tmp_path)
    assert "inherited" in page.texts(".badge")
    assert page.one("#score").all("circle")[0].attributes["cx"] == "0%"


def test_several_runs_share_the_charts(tmp_path, capsys):
    folders = [tmp_path / "a/run", tmp_path / "b/run"]
    reported.saved(folders[0], max_metric_calls=100)
    simulate(toy_job()).save(folders[1])
    assert main(["report", *map(str, folders), str(folders[0]), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"] == list(map(str, folders))
    page = parsed((folders[0] / "report.html").read_text(encoding="utf-8"))
    assert [len(plot.all("path")) for plot in page.one("#score").all(".plot")] == [2, 2]
    assert page.one("#score").texts("span") == list(map(str, folders))
    assert "different validation rows" in page.one(".warning").text


def test_a_page_short_of_room_keeps_the_winner_and_says_what_is_left_out(
    folder, simulation, monkeypatch
):
    monkeypatch.setattr(page_module, "_ROOM", 1_200)
    page = page_of(folder)
    assert "best" in page.one("#lineage").texts(".badge")
    for section in ("#timeline", "#lineage", "#repairs", "#examples"):
        assert "Left out" in page.one(section).text


@pytest.mark.parametrize("scores", [[0], [1, 1], [-5, -3], [1e-20, 2e-20], [-9e299, 9e299]])
def test_any_scores_fit_their_axis(scores):
    axis = charts.score_axis(scores)
    assert all(0 < axis.place(score) < 100 for score in scores) and len(axis.ticks) <= 6


def test_hostile_text_stays_text(tmp_path):
    reported.hostile(tmp_path / "<b>")
    page = page_of(tmp_path / "<b>")
    assert page.all("script") == page.all("img") == [] and page.one("h1").text == "<b>"
    for section in ("#summary", "#lineage", "#repairs", "#examples"):
        assert reported.SPELLED_OUT in page.one(section).text


def test_many_long_members_make_a_bounded_page(tmp_path):
    @attrs.frozen(kw_only=True)
    class Wordy(fe.Workflow):
        def stages(self):
            return [fe.Stage(self.score, cost=1)]

        def admit(self, state, opening):
            head = opening.pool.head.serial
            text = f"{head} {'<' * 1_000}\n" * 20
            return fe.Work(artifact={"prompt": text}, parents=[head]) if head < 200 else None

        async def score(self, ctx, item):
            return fe.Commit({0: item.id})

    simulate(fe.Job(Wordy(seed={"prompt": ""}, max_live=1), {}, budget=fe.Budget(minutes=1))).save(
        tmp_path
    )
    html = page_module.page([read(tmp_path)])
    assert len(html) < 2_000_000 and "of 201 members" in html and 'id="run-0-member-200"' in html


def test_the_summary_has_the_worse_rows_and_the_diff(tmp_path):
    def solver(messages):
        if messages[-1]["content"] == "query 19 on topic 3":
            return "spoilt" if "rule" in messages[0]["content"] else "right"
        return lessons.solver(messages)

    job = prepare(**{**lessons.CALL, "task_lm": solver, "max_metric_calls": 150})
    simulate(job).save(tmp_path)
    result = fe.History(tmp_path).result()
    test = [{**row, "input": row["input"].replace("question", "query")} for row in lessons.rows(20)]
    fe.score_held_out(job, result, test)
    assert main(["report", str(tmp_path)]) == 0
    page = parsed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert page.one(".worse").texts(".text") == ["query 19 on topic 3", "right", "spoilt"]
    assert "1 got worse" in page.one(".verdict").text and "rule" in page.one(".change").text


def test_each_edit_says_what_it_was_tried_on_and_why_it_was_kept_or_dropped(tmp_path):
    rules = (("Shout.", None), (reported.HOSTILE[:90], 1.0))
    simulate(editing.editing_job(rules)).save(tmp_path)
    page = page_of(tmp_path)
    kept, dropped = page.one("#edits").all("details")
    assert page.all("script") == [] and kept.texts("ins") == kept.texts("b") == [rules[1][0]]
    assert kept.texts(".note") == ["Tried on 4 rows: 3 got better and 1 got worse. It helped."]
    assert [each.one(".badge").text for each in (kept, dropped)] == ["kept", "dropped"]
    assert "together with 2 other edits on 4 rows" in dropped.text
    assert "1 kept, 1 dropped" in page.one(".tiles").text


def test_an_axis_is_labelled_on_the_users_scale():
    axis = charts.score_axis([0.25, 0.75], lambda score: 10 - 8 * score)
    assert [(value, label) for value, label in axis.ticks][::2][:2] == [(0.75, "4"), (0.5, "6")]


def test_a_diff_keeps_a_number_whole():
    shown = diff(
        {"p": "rate the bin at 0.25 of its room"}, {"p": "rate the bin at 0.5 of its room"}
    )
    assert "<del>0.25 </del><ins>0.5 </ins>" in shown
