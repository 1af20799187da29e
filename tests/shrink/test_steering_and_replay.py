"""A shrinking run takes hints, and a replay judges its members by length as the run did."""

import threading

import desk
from desk import ADVICE, RULES

import flashevolve as fe
from flashevolve.cli import main
from flashevolve.shrink import prepare
from flashevolve.testing import simulate

LONG = desk.prompt_of([*RULES, *ADVICE[:8]])


def test_a_hint_reaches_the_rewrites():
    asked, is_hinted = [], threading.Event()

    def model(messages):
        is_hinted.wait()
        return desk.model(messages)

    def reflector(messages):
        asked.append(messages[-1]["content"])
        return desk.tightener(messages)

    with fe.Host() as host:
        run = host.start(prepare(desk.rows(60), LONG, task_lm=model, reflection_lm=reflector))
        try:
            run.hint("Keep the colons.")
        finally:
            is_hinted.set()
        run.wait()
    assert asked and all("asks: Keep the colons." in request for request in asked)


def test_the_shortest_member_wins_again_unless_it_is_now_worse(tmp_path, capsys):
    def model(messages):
        return desk.model(messages) + " ." * (ADVICE[0] in messages[0]["content"])

    run = simulate(prepare(desk.rows(60), LONG, task_lm=model, reflection_lm=desk.echo))
    run.save(tmp_path)
    pool = run.result.pool
    assert ADVICE[0] not in pool.best.artifact["prompt"]
    assert fe.replay(tmp_path, metric=lambda row, reply: 0.5).rescored.winner == pool.best.serial
    winner = fe.replay(tmp_path, metric=lambda row, reply: reply.endswith(".")).rescored.winner
    assert winner == max(x.serial for x in pool.members if ADVICE[0] in x.artifact["prompt"])
    assert main(["show", str(tmp_path)]) == 0
    assert f"lost: {len(LONG):,} characters" in capsys.readouterr().out
