"""A run folder from the first release with ACE. It must never be regenerated."""

import shutil
from pathlib import Path

import ace_school
import attrs

import flashevolve as fe
from flashevolve.adapters.ace import ACEResult

KEPT = Path(__file__).parent / "kept_run"


def test_it_opens_replays_and_resumes(tmp_path):
    folder = shutil.copytree(KEPT, tmp_path / "run")
    stopped = fe.History(folder).result()
    assert (stopped.stop_reason, stopped.pool.version > 0) == ("minutes", True)
    assert fe.replay(folder).calls == stopped.model_calls

    model = ace_school.model()
    job = fe.Job.load(folder, models={"task": model, "reflection": model})
    job = attrs.evolve(job, budget=fe.Budget())
    result = ACEResult.of(job, fe.run(job))
    assert (result.run.stop_reason, result.score, len(result.newest.bullets)) == ("finished", 1, 4)
    assert all(part.release == "0.1.0" for part in fe.replay(folder).skipped)
