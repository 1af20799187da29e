"""Holds every tuned number of the search. Each has a reason that holds for real models."""

NOISE = 1.0
"""Standard errors within which two candidates count as level. It is low because a wrong guess
between two such candidates costs little."""

CLEAR = 2.0
"""Standard errors by which an edit must gain if it takes out the owner's text. That is the usual
bar for a finding, and the rows may not test what the text is for."""

FEWEST_RIVALS = 4
"""The rivals that a candidate is taken to have, beside those that were run. With no others, the
allowance for chance is then that of a one-sided test at 5%."""

TRAINING_WEIGHT = 0.5
"""What a training row counts for beside a validation row, when candidates are ranked. The edits
were written from those rows, so their gain there overstates the gain on new ones."""

ROUNDS = 5
"""The trials that a budget should pay for, which sets their size. In recorded runs with real
models, nearly all of the gain comes in the first few steps."""

MOST_ROWS = 200
"""The largest first trial, unless the validation is larger and the budget ample. Its standard error
is about 0.025, which is under most gains that hold on new rows."""

FEWEST_FAILURES = 8
"""The failed examples that a reflection should see, so that it can tell a pattern from an
accident."""

FEWEST_ROWS = 2 * FEWEST_FAILURES
"""The smallest trial, where the rows and the budget allow it: enough to have those failures if half
of the rows fail. A tiny model's rewrites gain much or nothing, so theirs are this small."""

MOST_FAILURES = 40
"""The failed examples that a reflection sees at most, unless the user sets the number. More would
crowd a model's attention, and the rest are summarised."""

EXAMPLE_CHARACTERS = 40_000
"""The room for those examples, about 10,000 tokens. Examples that passed get a fifth as much."""

TYPICAL_REFLECTION = (3_000, 1_000)
"""The tokens that a reflection is taken to read and write, until one has been measured."""

WRITING_PRICE = 4
"""What a written token costs, in read tokens, where prices are unknown. Providers charge 4 to 8."""

REFLECTION_PRICE = 10
"""How much dearer the reflection model is taken to be than the task model, where prices are
unknown. That is the usual step from a provider's small model to its large one."""

QUORUM = 0.75
"""The share of a first run's rows, or of a round's reflections, that the next step waits for. The
slowest quarter of a model's replies takes as long again as the rest."""

PATIENCE = 3
"""The fewest rounds without a gain after which the search stops. A later step of a real model helps
about a third of the time."""

SAME_TEXT = 0.5
"""The share of a sentence's words that a reply must keep for the sentence to count as revised, and
not as left out."""
