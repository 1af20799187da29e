"""The default search, which improves a prompt or an agent's files by small, measured edits.

The model does the work of language, and measurement only chooses. The search runs its best
candidate on the training rows, shows a reflection model what failed, and asks for edits. It runs
all of a round's edits together, on the same rows, and keeps them if the score rises. It splits them
only when they fail, or to shorten the winner.

    constants        every tuned number, with its reason
    edits            what an edit is, and how it is applied
    reading          how a reply becomes edits
    worked_examples  how training rows become examples, which count as one edit
    evidence         the model of noise, and the choice of the winner
    state            the settings, and the fold of the run's events
    schedule         what to do next, and when to stop
    prompts          what the reflection model is asked
    proposing        the stages that ask it
    workflow         the stages that measure, and the workflow
    command          its place on the command line
"""
