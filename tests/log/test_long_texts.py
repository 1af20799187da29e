"""Long texts that change a little are stored as differences, in the log and in memory."""

import json
import pickle
import random
import sys
import tracemalloc

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import job_of, only, records_of, seeded

from flashevolve import Member, Work
from flashevolve import events as ev
from flashevolve._util.packing import Recent, text_of
from flashevolve.errors import LogDamaged, ReplayDiverged
from flashevolve.ledger.state import fold_all
from flashevolve.log import codec
from flashevolve.log.codec import HEADER, Encoder
from flashevolve.pool import packed
from flashevolve.testing import simulate


def prose(lines, seed=0):
    rng = random.Random(seed)
    return "".join(f"[{n}] advice {rng.getrandbits(200):x} → fine\n" for n in range(lines))


def versions(text, count, seed=0):
    rng = random.Random(seed)
    for number in range(count):
        at = rng.randrange(len(text))
        text = f"{text[:at]}<{number}>{text[at + rng.randrange(5) :]}"
        yield text


def log_of(texts):
    encoder, lines = Encoder(), [HEADER]
    for number, text in enumerate(texts):
        ev.stamp(event := ev.CodeCalled(1, "1", [text]), number, 0.0)
        lines.append(encoder.encode([event]))
    return b"".join(lines)


PLACE = st.integers(0, 9000)
INSERT = st.sampled_from(["", "x", "\U0001f600", "\ud800 ", "$", "same " * 300, prose(9, 1)])


@seeded(60)
@given(
    st.sampled_from([prose(120), "a" * 9000, "ab" * 4000]),
    st.lists(st.tuples(PLACE, PLACE, PLACE, INSERT), max_size=12),
)
def test_any_series_of_edits_comes_back_whole(text, edits):
    texts = [text]
    for start, end, again, insert in edits:
        texts.append(text := text[:start] + insert + text[end:] + text[again : again + 500])
    texts += texts[::2]
    recent = Recent()
    assert [text_of(each) for each in list(map(recent.pack, texts))] == texts
    assert [record[0].request[0] for record in records_of(log_of(texts))] == texts


def test_surrogates_that_json_joins_do_not_shift_later_texts():
    pair, joined = "\ud83d" + "\ude00", "\U0001f600"
    texts = [pair + prose(100), f"{pair}{prose(100)}more"]
    read = [record[0].request[0] for record in records_of(log_of(texts))]
    assert read == [text.replace(pair, joined) for text in texts]


def test_each_version_takes_little_of_the_log():
    texts = list(versions(prose(1000), 300))
    log = log_of(texts)
    assert len(log) < 1.1 * len(texts[0]) + 300 * len(texts)
    assert [record[0].request[0] for record in records_of(log)] == texts


def test_a_part_outside_its_base_is_damage():
    header, first, second, _ = log_of(versions(prose(100), 2)).split(b"\n")
    fields = json.loads(second)
    fields["events"][0]["request"][0]["="][0] = [0, 10**6]
    body = json.dumps({name: fields[name] for name in ("n", "t", "events")})[1:].encode()
    forged = b'{"crc":"%08x",%b\n' % (codec.zlib.crc32(body), body)
    with pytest.raises(LogDamaged, match="line 3, is not a record"):
        records_of(b"\n".join([header, first, forged]))


def test_a_packed_member_behaves_as_any_other():
    recent, (old, new) = Recent(), versions(prose(100), 2)
    recent.pack(old)
    plain = Member(1, {"playbook": new, "note": "short"}, (0,), {0: 1.0})
    member = packed(plain, recent)
    assert (member, hash(member)) == (plain, hash(plain))
    assert json.dumps(member.artifact) == json.dumps(plain.artifact)
    assert attrs.evolve(member) == pickle.loads(pickle.dumps(member)) == plain
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        member.artifact = {}


def test_members_and_tapes_hold_one_copy_of_a_long_text():
    texts = list(versions(prose(1000), 120))

    async def stage(ctx, item):
        if item.id == len(texts):
            await ctx.map(lambda branch, text: branch.complete("model", text), texts)
        return Work(artifact={"prompt": texts[item.id - 1]})

    run = simulate(job_of(stage, model=lambda messages: "ok", last=len(texts), max_live=1))
    log = run.cut(only(ev.Delivered, run)[-1].record)
    tracemalloc.start()
    state = fold_all(codec.Decoder().feed(log))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < sum(map(sys.getsizeof, texts)) / 2  # a quarter of all, as each is held twice
    assert [member.artifact["prompt"] for member in state.pool.members[1:]] == texts[:-1]
    calls = [call for call in state.live[len(texts)].tape.values() if isinstance(call, ev.Call)]
    assert sorted(call.request["messages"][0]["content"] for call in calls) == sorted(texts)


def test_long_requests_are_recalled_and_checked():
    texts, asked = list(versions(prose(100), 3)), []

    async def stage(ctx, item):
        for text in texts:
            await ctx.complete("model", text)

    job = job_of(stage, model=lambda messages: asked.append(messages[0]["content"]) or "ok")
    run = simulate(job)
    asked.clear()
    simulate(job, resume=run.cut(only(ev.Finished, run)[-1].record)).replay()
    assert not set(asked) & set(texts)
    texts[2] += "!"
    with pytest.raises(ReplayDiverged) as raised:
        run.replay()
    assert raised.value.recorded + "!" == raised.value.replayed == texts[2]
