"""Whatever comes between a decision and its line in the log, the log stays readable."""

import signal

import attrs
import pytest
import trio
from toy import Given, job_of

import flashevolve as fe
from flashevolve import events as ev
from flashevolve.errors import LogWriteFailed
from flashevolve.log.codec import Encoder


@pytest.fixture
def job(tmp_path):
    return attrs.evolve(job_of(last=3), run_dir=tmp_path)


def before_the_first_commit_is_written(patch, mishap):
    encode, left = Encoder.encode, [mishap]

    def encode_with_mishap(encoder, record, wall_time):
        if left and any(isinstance(event, ev.Committed) for event in record):
            left.pop()()
        return encode(encoder, record, wall_time)

    patch.setattr(Encoder, "encode", encode_with_mishap)


def assert_resumes(job):
    assert fe.run(job).metric_calls == 4
    fe.replay(job.run_dir, workflow=Given(last=3))


def test_ctrl_c_in_a_trio_application(job, monkeypatch):
    async def main():
        async with trio.open_nursery() as nursery:
            await (await fe.start(nursery, job)).wait()

    before_the_first_commit_is_written(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    try:
        with pytest.raises(BaseExceptionGroup) as raised:
            trio.run(main)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert raised.value.subgroup(KeyboardInterrupt)
    assert fe.History(job.run_dir).result().stop_reason == "interrupted"
    assert_resumes(job)


def test_a_record_that_cannot_be_encoded(job, monkeypatch):
    def run_out_of_memory():
        raise MemoryError

    before_the_first_commit_is_written(monkeypatch, run_out_of_memory)
    with pytest.raises(LogWriteFailed, match="MemoryError"):
        fe.run(job)
    assert_resumes(job)
