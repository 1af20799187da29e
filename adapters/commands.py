"""Describes `flashevolve eval` and `evolve`. Every `--help` imports this, so it stays light."""

from flashevolve.cli.command import Command

_PROGRAM = Command(
    "improve a program, as an evaluator scores it",
    "flashevolve.adapters.evolve.command:add_program_arguments",
    "flashevolve.adapters.evolve.command:run_program",
    "initial_program.py --evaluator evaluator.py --model MODEL",
    (
        "--evaluator", "--model", "--description", "--target-score", "--limit-seconds",
        "--allow-read", "--max-metric-calls", "--max-cost", "--run-dir",
    ),
)  # fmt: skip

EVOLVE = Command(
    "improve any agent's files, or a program",
    "flashevolve.adapters.evolve.command:add_agent_arguments",
    "flashevolve.adapters.evolve.command:run_agent",
    'SKILL.md --run "python agent.py" --tasks tasks.jsonl --reflection-model MODEL',
    (
        "--run", "--tasks", "--reflection-model", "--score", "--metric", "--project",
        "--run-seconds", "--hint", "--max-cost", "--run-dir",
    ),
    forms={"--evaluator": _PROGRAM},
)  # fmt: skip


_MODULE = "flashevolve.adapters.evaluation.command"

EVAL = Command(
    "score a prompt, compare two prompts or models, or gate one in CI",
    f"{_MODULE}:add_arguments",
    f"{_MODULE}:run",
    "tickets.csv --prompt-file prompt.md --model PROVIDER/NAME --min-score 0.9",
    (
        "--prompt-file", "--model", "--input", "--answer", "--metric", "--rubric-file",
        "--min-score", "--fail-if-worse", "--junit", "--max-cost", "--dry-run",
    ),
    error_status=3,
    summarize=f"{_MODULE}:summarize",
)  # fmt: skip
