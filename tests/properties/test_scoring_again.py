"""A replay with a metric scores the recorded replies of every algorithm, and calls no model."""

import json
import re
from pathlib import Path

import pytest
from commands import EVAL, SEARCHES, command, searches

import flashevolve as fe
from flashevolve.cli import main
from flashevolve.errors import ConfigError

RIGHT = "def score(row, reply): return float(row['answer'] in reply)\n"
BROKEN = "def score(row, reply): raise KeyError('gone')\n"
OWN = "--metric metric.py:score --run-dir run --max-metric-calls 60"


def inverted(row, reply):
    return float(row["answer"] not in reply)


def printed(capsys, line, status=0):
    capsys.readouterr()
    assert main(line.split()) == status
    return capsys.readouterr().out


@pytest.fixture(autouse=True)
def metric_file(provider):
    Path("metric.py").write_text(RIGHT)


@pytest.mark.parametrize(("search", "seed"), searches())
def test_the_same_metric_moves_nothing_and_its_opposite_moves_all(provider, capsys, search, seed):
    answer, _ = command(capsys, f"{SEARCHES[search]} {OWN} --seed {seed}")
    calls, files = len(provider.calls), {x: x.read_bytes() for x in Path("run").rglob("events.*")}
    pool = fe.History("run").result().pool
    same = command(capsys, "replay run --rescore")[0]["rescored"]
    scores = [(each["serial"], each["after"], each["moved"]) for each in same["members"]]
    assert scores == [(member.serial, member.mean, {}) for member in pool.confirmed]
    assert same["winner"] == pool.best.serial != 0 and same["winner_changes"] is False
    assert same["held_out"]["best"]["after"] == answer["held_out"]["best_score"]
    other = fe.replay("run", metric=inverted).rescored
    for each in other.members:
        assert each.moved == {row: (x, 1 - x) for row, x in pool[each.serial].scores.items()}
    assert (other.winner, other.winner_changes) == (0, True)
    assert other.held_out.gain == pytest.approx(-same["held_out"]["gain"])
    assert len(provider.calls) == calls and all(x.read_bytes() == files[x] for x in files)


def test_a_metric_that_now_raises_is_said_not_to_have_run(capsys):
    command(capsys, f"{SEARCHES['default']} {OWN}")
    Path("metric.py").write_text(BROKEN)
    text = printed(capsys, "replay run")
    assert "No metric was run" in text and "metric:score" in text
    assert "metric:score" in fe.replay("run").not_run
    assert "KeyError" in command(capsys, "replay run --rescore", 2)[0]["error"]
    Path("metric.py").write_text("def score(:")
    with pytest.raises(ConfigError, match="cannot load metric:score: SyntaxError"):
        fe.replay("run", rescore=True)


def test_the_default_search_keeps_its_seed_against_a_lead_within_noise(capsys):
    command(capsys, f"{SEARCHES['default']} {OWN}")

    def nearly_flat(row, reply):
        number, is_right = int(row["input"].split()[2]), row["answer"] in reply
        return float(is_right if number < 2 else number == 2 and not is_right)

    found = fe.replay("run", metric=nearly_flat).rescored
    assert found.members[-1].after > found.members[0].after and found.winner == 0


def test_rows_that_both_train_and_validate_are_scored_from_their_trials(capsys):
    line = SEARCHES["default"].replace("--val val.jsonl", "--val train.jsonl")
    command(capsys, f"{line} {OWN}")
    members = fe.replay("run", metric=inverted).rescored.members
    assert len(members) > 1 and all(len(each.moved) == each.rows == 8 for each in members)


def test_an_eval_is_scored_without_its_baseline(capsys):
    Path("new.md").write_text("On topic 0, say w0x.")
    command(capsys, f"{EVAL} --prompt-file new.md --run-dir run")
    [member] = fe.replay("run", metric="metric.py:score").rescored.members
    assert (member.before, member.after, member.rows) == (0.25, 0.25, 12)


def test_an_online_run_gets_its_mean_again(capsys):
    line = "optimize train.jsonl --prompt Answer. --model openai/task --algorithm ace --online"
    command(capsys, f"{line} --window 2 --reflection-model openai/ace {OWN}")
    found = fe.replay("run", metric=inverted).rescored
    assert sum(found.online) == pytest.approx(1) and found.winner_changes is False


def test_a_fork_cannot_say_who_wins_without_its_sources_replies(capsys):
    command(capsys, f"{SEARCHES['paper']} {OWN}".replace("calls 60", "calls 8"))
    command(capsys, "fork run --run-dir fork --max-metric-calls 60")
    found = fe.replay("fork", metric=inverted).rescored
    assert found.members and (found.missing, found.winner) == ((0,), None)
    assert "cannot be said" in printed(capsys, "replay fork --rescore")


def test_a_judge_is_answered_from_the_log_or_not_at_all(provider, capsys):
    provider.judge = lambda asked: json.dumps({"explanation": "So.", "score": 4})
    Path("brief.md").write_text("Is it brief?")
    Path("kind.md").write_text("Is it kind?")
    command(capsys, f"{EVAL} --rubric-file brief.md --judge-model openai/judge --run-dir run")
    calls = len(provider.calls)
    [member] = command(capsys, "replay run --rescore")[0]["rescored"]["members"]
    assert member["before"] == member["after"] == 4
    assert "calls no model" in command(capsys, "replay run --rubric-file kind.md", 2)[0]["error"]
    assert len(provider.calls) == calls


def test_the_command_lists_verdicts_and_moved_scores(capsys):
    command(capsys, f"{SEARCHES['paper']} {OWN} --staleness full")
    Path("picky.py").write_text(
        "import attrs, flashevolve as fe\n@attrs.frozen\nclass Picky:\n"
        "    def judge(self, facts): return fe.Discard('never')\n"
    )
    answer, _ = command(capsys, "replay run --staleness picky.py:Picky", 1)
    assert not answer["agrees"] and answer["record"] == answer["verdicts"][0]["record"]
    text = printed(capsys, "replay run --staleness picky.py:Picky", 1)
    assert text.count("accept becomes discard (never)") == len(answer["verdicts"])
    assert "changes none" in printed(capsys, "replay run --staleness guarded(max_gap=99)")
    assert "fork" in command(capsys, "replay run --staleness sync", 2)[0]["error"]
    Path("metric.py").write_text(RIGHT.replace(" in ", " not in "))
    text = printed(capsys, "replay run --rescore")
    assert re.search(r"0 +0.000 +1.000 +8 of 8", text) and "The winner changes" in text


@pytest.mark.parametrize(("search", "seed"), searches())
def test_show_says_by_how_much_each_member_won_or_lost(capsys, search, seed):
    command(capsys, f"{SEARCHES[search]} {OWN} --seed {seed}")
    pool = fe.History("run").result().pool
    why = {each["serial"]: each["why"] for each in command(capsys, "show run")[0]["members"]}
    gain, rows = pool.best.mean, int(sum(pool.best.scores.values()))
    assert why[pool.best.serial] == (
        f"best: {gain:+.3f} against the seed; {rows} of 8 rows better, 0 worse"
    )
    assert why[0].startswith(f"lost: {-gain:+.3f} against member {pool.best.serial}; 0 of 8 rows")
