"""The files in a run's folder hold its present winner, or are the user's own."""

from pathlib import Path

import attrs
import pytest

import flashevolve as fe


@attrs.frozen(kw_only=True)
class ChangingItsMind(fe.Workflow):
    """Its first candidate is the best, until the second names the seed."""

    max_live: int = 1

    def stages(self):
        return [fe.Stage(self.validate, cost=1)]

    def admit(self, state, opening):
        if (number := len(opening.pool.members)) < 3:
            return fe.Work(artifact=dict.fromkeys(self.seed, f"Try {number}."), parents=[0])
        return None

    async def validate(self, ctx, item):
        await ctx.call(len, "", metric_call=True)
        return fe.Commit({0: item.id}, best=0 if item.id == 2 else None)


def stopped_early(run, *components):
    workflow = ChangingItsMind(seed=dict.fromkeys(components, "Seed."))
    fe.run(fe.Job(workflow, budget=fe.Budget(metric_calls=2), run_dir="run"))
    return run("resume run")["files"]


@pytest.mark.parametrize("lists_paths", [True, False], ids=["today's", "release 0.1's"])
@pytest.mark.parametrize("components", [["prompt"], ["a b.md", "skills/c.md"]])
def test_an_earlier_winner_goes_when_the_seed_is_kept(run, components, lists_paths):
    files = stopped_early(run, *components)
    assert len(files) == len(components) + 1
    Path("run/my copy").write_bytes(Path(files[0]).read_bytes())
    if not lists_paths:
        lines = Path("run/.written").read_text().split()
        Path("run/.written").write_text("\n".join(each for each in lines if each[0] != "."))
    result = run("resume run --max-metric-calls 9")
    assert (result["decision"], result["files"]) == ("keep_seed", [])
    assert list(Path("run").glob("best*")) == [] and Path("run/my copy").exists()


def test_a_file_that_the_user_edited_or_linked_stays(run, text):
    best, diff = map(Path, stopped_early(run, "prompt"))
    best.write_text("Try 1, with my own words.")
    diff.rename("mine.diff")
    diff.symlink_to("../mine.diff")
    assert "best.txt has been edited, so it stays" in text("resume run --max-metric-calls 9")[1]
    assert best.read_text() == "Try 1, with my own words." and diff.is_symlink() and diff.exists()
