"""What `--help` lists, and what becomes of a flag that is given twice."""

import argparse
import re

import pytest

from flashevolve.algorithm import algorithm_named
from flashevolve.cli.arguments import installed_commands, parser_of
from flashevolve.errors import ConfigError

FORMS = {
    f"{name} {flag}".strip(): command
    for name, usual in installed_commands().items()
    for flag, command in {"": usual, **usual.forms}.items()
}
PAIRS = [("1", "0.5"), ("1", "2"), ("1,2", "3,4"), ("on", "off"), ("{}", '{"a": 1}')]


def listed(text, capsys, line):
    with pytest.raises(SystemExit):
        text(line)
    shown = capsys.readouterr().out
    assert f"example:\n  flashevolve {line.split()[0]} " in shown
    return set(re.findall(r"(?m)^  (?:-\w[^,\n]*, )?(--[\w-]+)", shown))


@pytest.mark.parametrize("form", FORMS)
def test_help_lists_a_dozen_flags_at_most_and_help_all_lists_every_one(text, capsys, form):
    brief, whole = (listed(text, capsys, f"{form} {flag}".replace("--evaluator", "--evaluator e"))
                    for flag in ("--help", "--help-all"))  # fmt: skip
    every = {name for flag in parser_of(form, FORMS[form]).flags for name in flag.names}
    assert len(brief - {"--help-all"}) <= 12 and brief >= set(FORMS[form].common)
    assert whole | {"--help-all"} >= {name for name in every if name.startswith("--")}
    assert ("--help-all" in brief) == (brief != whole)


def test_help_lists_the_flags_of_the_algorithm_that_is_named(text, capsys):
    assert "--search" in listed(text, capsys, "optimize --help-all")
    assert "--playbook" in listed(text, capsys, "optimize --algorithm ace --help")
    assert "--search" in text("optimize quiz.csv --algorithm ace --search paper", status=2)[1]


def two_values(action):
    def are_valid(pair):
        try:
            return [(action.type or str)(each) for each in pair]
        except (ValueError, argparse.ArgumentTypeError):
            return None

    return list(action.choices)[:2] if action.choices else next(filter(are_valid, PAIRS))


@pytest.mark.parametrize(
    ("form", "algorithm"),
    [
        *((form, None) for form in FORMS),
        *(("optimize", a) for a in ("gepa", "ace", "meta-harness")),
    ],
)
def test_every_repeated_flag_is_used_or_refused(form, algorithm):
    parser = parser_of(form, FORMS[form])
    if algorithm:
        algorithm_named(algorithm).add_arguments(parser.add_argument_group(algorithm))
    needed = ["x", "--evaluator", "1"] if "--evaluator" in form else ["x"] * (form != "check")
    for flag in parser.flags:
        action = flag.action
        if not action.option_strings or action.nargs == 0:
            continue
        first, second = ([flag.names[0], *[v] * (action.nargs or 1)] for v in two_values(action))
        if flag.repeats:
            assert len(getattr(parser.parse_args([*needed, *first, *second]), action.dest)) == 2
            continue
        parser.parse_args([*needed, *first, *first])
        with pytest.raises(ConfigError, match=f"{flag.names[0]} is given twice"):
            parser.parse_args([*needed, *first, *second])


def test_a_second_schema_is_refused_before_anything_is_spent(run, server):
    answer = run("eval quiz.csv --prompt p --schema a.json --schema b.json", status=2)
    assert "--schema is given twice" in answer["error"] and not server.requests
