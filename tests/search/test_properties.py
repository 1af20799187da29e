"""What must always hold, on random tasks in English. A librarian shelves books by their subject."""

import collections
import functools
import random
import re

import pytest

import flashevolve
from flashevolve import events as ev
from flashevolve.adapters.gepa import prepare
from flashevolve.history.edits import edits_of
from flashevolve.testing import simulate

SUBJECTS = [
    "birds",
    "poetry",
    "chess",
    "glaciers",
    "opera",
    "algebra",
    "baking",
    "sailing",
    "pottery",
    "volcanoes",
]
FLOORS = ["basement", "attic", "annex", "gallery"]
WORDINGS = ["Books on {} go in the {}.", "Shelve anything about {} in the {}.", "For {}, say {}."]
RULE = re.compile(rf"(?m)^- .*?\b({'|'.join(SUBJECTS)})\b.*?\b({'|'.join(FLOORS)})\b.*$")
OWN = ["- Never name a borrower.", "- Fines are not your business."]
TOP = "You shelve books for {{ branch }}.\n\n\n## Conduct\n" + "\n".join(OWN) + "\n\n## Floors\n"
FIRST = "- When in doubt, say lobby."
END = "\n\n{% if branch %}\nName the floor,   and nothing else.\n{% endif %}\n"
SEED = TOP + FIRST + END


class Library:
    """A task with its two scripted models. The reflection model has one of several bad habits."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.truth = {subject: rng.choice(FLOORS) for subject in SUBJECTS}
        self.flips, self.most = rng.choice([0, 0, 0.05]), rng.choice([1, 3, 10])
        self.habit = ["edits", "rewrites", "abridges", "forgets", "breaks"][seed % 5]
        self.size = rng.choice([20, 40])
        self.budget = self.size * rng.choice([3, 8, 20])
        self.runs = collections.defaultdict(dict)

    def rows(self, split):
        subjects = (SUBJECTS[n % len(SUBJECTS)] for n in range(self.size))
        return [
            {"input": f"{split}-{n} on {subject}", "answer": self.truth[subject], "branch": "Ely"}
            for n, subject in enumerate(subjects)
        ]

    def job(self, **settings):
        train, val = self.rows("train"), self.rows("val")
        models = {"task_lm": self.answer, "reflection_lm": self.reflect}
        return prepare({"prompt": SEED}, train, val, **models, **settings)

    def answer(self, messages):
        prompt, asked = messages[0]["content"], messages[-1]["content"]
        floor = dict(RULE.findall(prompt)).get(subject := asked.split()[-1], "lobby")
        floor = "lobby" if random.Random(prompt + asked).random() < self.flips else floor
        self.runs[prompt][asked] = floor == self.truth[subject]
        return floor

    def reflect(self, request):
        current = request[request.index(TOP) : request.index(END.rstrip()) + len(END) - 1]
        known = dict(RULE.findall(current))
        failed = re.findall(r"## Failure.*\nInput: \S+ on (\w+)", request)
        offered = [subject for subject, _ in RULE.findall(request)]
        wanted = [x for x in dict.fromkeys(failed or offered) if x not in known]
        wanted = self.rng.sample(wanted, min(len(wanted), self.most)) if failed else wanted
        rules = [f"- {self.rng.choice(WORDINGS).format(x, self.truth[x])}" for x in wanted]
        if self.habit == "edits":
            edit = "EDIT: a floor\n<<<<<<< SEARCH\n{0}\n=======\n{0}\n{1}\n>>>>>>> REPLACE\n"
            return "".join(edit.format(FIRST, rule) for rule in rules) or "NO EDITS"
        text = current.replace(FIRST, "\n".join([FIRST, *rules])).replace("\n\n\n", "\n\n")
        if self.habit == "abridges":
            text = text.replace("\n".join(OWN), "[as above]")
        elif self.habit == "forgets":
            text = text.replace(OWN[1] + "\n", "")
        elif self.habit == "breaks":
            text = text.replace("{% endif %}", "{% else %}")
        return f"```\n{text}\n```"


@functools.cache
def searched(seed):
    library = Library(seed)
    job = library.job(max_metric_calls=library.budget, seed=seed)
    return library, simulate(job, seed=seed)


def as_sent(library, prompt):
    """Return the results of a prompt, which was sent with its template filled in."""
    rules = RULE.findall(prompt)
    return [runs for sent, runs in library.runs.items() if RULE.findall(sent) == rules]


each_task = pytest.mark.parametrize("seed", range(20))


@each_task
def test_the_winner_was_run_whole_and_nothing_validated_clearly_beat_it(seed):
    library, run = searched(seed)
    best = run.result.pool.best
    val = [row["input"] for row in library.rows("val")]
    measured = [[runs.get(x) for x in val] for runs in as_sent(library, best.artifact["prompt"])]
    assert list(best.scores.values()) in measured
    for rival in run.result.pool.confirmed:
        changes = [rival.scores[row] - score for row, score in best.scores.items()]
        assert sum(changes) <= 2.5 * sum(map(abs, changes)) ** 0.5 * bool(library.flips)
    assert run.result.metric_calls <= library.budget


@each_task
def test_a_right_rule_is_run_and_the_reason_for_the_stop_is_true(seed):
    library, run = searched(seed)
    result = run.result
    assert any(RULE.search(prompt) for prompt in library.runs)
    assert ("no candidate beat the seed" in result.detail) == (result.best["prompt"] == SEED)
    if result.stop_reason == "max_metric_calls":
        assert library.budget - result.metric_calls < 2 * library.size
        assert not re.search("no training row fails|no clear gain", result.detail)
    elif "no training row fails" in result.detail:
        trained = [
            [x for row, x in runs.items() if "train" in row] for runs in library.runs.values()
        ]
        assert [True] * library.size in trained
    else:
        assert re.search(r"the last [1-9]\d* rounds brought no clear gain", result.detail)


@each_task
def test_every_byte_of_the_owners_stays_and_each_rule_is_said_once_in_its_place(seed):
    library, run = searched(seed)
    winner = run.result.best["prompt"]
    assert winner.startswith(TOP + FIRST) and winner.endswith(END)
    added = winner.removeprefix(TOP + FIRST).removesuffix(END).split("\n")[1:]
    subjects = [RULE.fullmatch(line)[1] for line in added]
    assert len(subjects) == len(set(subjects)) >= (not library.flips)
    for member in run.result.pool.members:
        assert "{% endif %}" in member.artifact["prompt"]


@each_task
def test_the_figures_for_an_edit_were_measured(seed):
    library, run = searched(seed)
    records = [
        record
        for event in run.events
        if isinstance(event, ev.Finished) and event.stage == "trial"
        for record in (event.amend.change if event.amend else event.data)["edits"]
    ]
    counted = set()
    for after in library.runs.values():
        for before in library.runs.values():
            rows = [row for row in after if row in before and "train" in row]
            changes = [after[row] - before[row] for row in rows]
            counted.add((len(rows), changes.count(1), changes.count(-1)))
    trials = [record["trial"] for record in records if record["trial"]]
    assert {(x["rows"], x["better"], x["worse"]) for x in trials} <= counted
    winner = run.result.pool.best
    held = "\n".join(edit.added for edit in edits_of(winner))
    assert sorted(RULE.findall(held)) == sorted(RULE.findall(winner.artifact["prompt"]))


def test_a_run_of_each_habit_replays(tmp_path):
    for seed in range(5):
        library = Library(seed)
        job = library.job(max_metric_calls=120, run_dir=tmp_path / str(seed))
        result = flashevolve.run(job)
        assert flashevolve.replay(job.run_dir).calls == result.model_calls
