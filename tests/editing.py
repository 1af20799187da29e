"""A scripted search that reports edits. Each adds one rule, and is tried on four rows."""

import attrs

import flashevolve as fe
from flashevolve.history.edits import EditRecord, TrialRecord

SEED = "Sort the tickets."
# Each rule, with its validation score, or None if it fails its trial.
RULES = (("Refunds are billing.", 0.75), ("Shout.", None), ("Be brief.", 0.5))


@attrs.frozen(kw_only=True)
class Editing(fe.Workflow):
    rules: tuple = RULES
    max_live: int = 1

    def stages(self):
        return [fe.Stage(self.propose), fe.Stage(self.trial), fe.Stage(self.validate)]

    def initial_state(self, pool):
        return 0

    def reduce(self, state, event, pool):
        return state + (isinstance(event, fe.events.Queued) and event.item.stage == "propose")

    def admit(self, state, opening):
        return fe.Work(data=state, parents=[0]) if state < len(self.rules) else None

    def record(self, id, **fields):
        text = self.rules[id][0]
        edit = EditRecord(id=id, component="prompt", summary=text, added=f"\n{text}", **fields)
        return {"id": id, "edits": [attrs.asdict(edit)]}

    async def propose(self, ctx, item):
        artifact = {"prompt": f"{self.seed['prompt']}\n{self.rules[item.data][0]}"}
        return fe.Work(
            artifact=artifact, data=self.record(item.data, reason="It is not tried yet.")
        )

    async def trial(self, ctx, item):
        id = item.data["id"]
        if self.rules[id][1] is None:
            trial = TrialRecord(rows=4, better=0, worse=2, edits=3)
            data = self.record(id, status="dropped", reason="It did harm.", trial=trial)
            return fe.Drop("it did harm", data)
        trial = TrialRecord(rows=4, better=3, worse=1)
        return fe.Work(data=self.record(id, status="kept", reason="It helped.", trial=trial))

    async def validate(self, ctx, item):
        if not item.parents:
            return fe.Commit(dict.fromkeys(range(4), 0.25))
        id = item.data["id"]
        return fe.Commit(dict.fromkeys(range(4), self.rules[id][1]), {**item.data, "kept": [id]})


def editing_job(rules=RULES, **more):
    return fe.Job(Editing(seed={"prompt": SEED}, rules=rules), {}, **more)
