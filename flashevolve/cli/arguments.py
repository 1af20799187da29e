"""Describes the built-in commands and parses the command line, with no heavy import."""

import argparse
import pkgutil
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from typing import Any

from flashevolve._util import registry
from flashevolve.cli import flags
from flashevolve.cli.command import Command, Parser
from flashevolve.cli.flags import DEFAULT_MODEL, member, path, text, whole
from flashevolve.errors import ConfigError

_OVERVIEW = """\
Improve a prompt, an agent's files or a program on your examples.
Every run can be resumed and replayed.

example:
  flashevolve optimize tickets.csv --prompt-file prompt.md --model PROVIDER/NAME"""


def _command(summary: str, adder: str, run: str, example: str, common: str = "") -> Command:
    adder, run = f"{__name__}:{adder}", f"{__package__}.{run}"
    return Command(summary, adder, run, example, tuple(common.split()))


COMMANDS = {
    "optimize": _command(
        "improve a prompt on a file of examples",
        "optimize",
        "optimize:optimize",
        "tickets.csv --prompt-file prompt.md --model PROVIDER/NAME",
        "--prompt-file --model --reflection-model --input --answer --metric --rubric-file --hint "
        "--test --max-cost --run-dir --dry-run",
    ),
    "shrink": _command(
        "make a prompt shorter, and no worse",
        "shrink",
        "optimize:shrink",
        "tickets.csv --prompt-file prompt.md --model PROVIDER/NAME",
        "--prompt-file --model --reflection-model --margin --input --answer --metric "
        "--rubric-file --test --max-cost --run-dir --dry-run",
    ),
    "resume": _command(
        "carry on a run, perhaps on a larger budget",
        "resume",
        "running:resume",
        "runs/tickets --max-metric-calls 2000",
        "--max-cost --max-metric-calls --max-tokens --minutes --concurrency --trust",
    ),
    "fork": _command(
        "start a new run from any version of an old one",
        "fork",
        "running:fork",
        "runs/tickets --at 1 --staleness guarded",
        "--at --model --reflection-model --rescore --staleness --max-cost --run-dir",
    ),
    "check": _command(
        "make one tiny call to each model, and say what works",
        "check",
        "check:check",
        "--model PROVIDER/NAME",
        "--model --reflection-model --judge-model --timeout",
    ),
    "show": _command("inspect a live or finished run", "show", "inspecting:show", "runs/tickets"),
    "watch": _command(
        "follow a run from another terminal", "folder", "inspecting:watch", "runs/tickets"
    ),
    "runs": _command("list a folder of runs, with their status", "runs", "running:runs", "runs"),
    "events": _command(
        "print a run's records as lines of JSON",
        "events",
        "running:events",
        "runs/tickets --after 120 --follow",
    ),
    "pause": _command(
        "stop a run once its calls in flight are recorded",
        "folder",
        "running:pause",
        "runs/tickets",
    ),
    "unpause": _command(
        "hand a paused or failed run back to its hosts", "folder", "running:unpause", "runs/tickets"
    ),
    "cancel": _command(
        "stop a run now, and keep hosts from resuming it",
        "folder",
        "running:cancel",
        "runs/tickets",
    ),
    "hint": _command(
        "give advice to a run's later reflections",
        "hint",
        "running:hint",
        'runs/tickets "Be brief."',
    ),
    "veto": _command("rule out one of a run's edits", "veto", "running:veto", "runs/tickets 3001"),
    "replay": _command(
        "check a run offline, or try another policy or metric on it",
        "replay",
        "inspecting:replay",
        "runs/tickets --metric exact",
    ),
    "report": _command(
        "write one HTML page about one or more runs", "report", "inspecting:report", "runs/tickets"
    ),
    "export": _command(
        "write the winner, or the history", "export", "inspecting:export", "runs/tickets -o new.md"
    ),
}


def _add_prompt(parser: ArgumentParser) -> Callable[..., object]:
    add = parser.add_argument_group("the prompt").add_argument
    add("--prompt-file", type=path, metavar="FILE", help="the prompt to start from")
    add("--prompt", type=text, metavar="TEXT", help="the same, as text")
    add("--tools", type=path, metavar="FILE", help="tools to offer with every row")
    add("--from", type=path, metavar="DIR", help="start from this run's winner and its settings")
    add("--hint", type=text, metavar="TEXT", help='for every rewrite, as in "keep it formal"')
    return add


def optimize(parser: ArgumentParser) -> None:
    flags.add_data_flags(parser, required=False)
    add = _add_prompt(parser)
    add("--max-prompt-tokens", type=whole, metavar="N", help="refuse any prompt that is longer")
    add = parser.add_argument
    add("--config", metavar="FILE", help="settings in TOML, named as these flags; flags win")
    add("--dry-run", action="store_true", help="show what would be run, and call no model")
    add("--val", metavar="FILE", help="validation examples; by default split off DATA")
    add("--test", metavar="FILE", help="held-out examples; split off DATA unless --val is given")
    folds = "cross-validate, or with 0 split; default: 2 to 5 for under 100 rows"
    add("--folds", type=flags.natural, metavar="N", help=folds)
    add("--algorithm", metavar="NAME", help="which to run; --help then lists its flags")
    flags.add_run_flags(parser)
    parser.set_defaults(seed=None)  # so that --from can tell whether it was given
    flags.add_model_flags(parser, DEFAULT_MODEL)
    flags.add_code_flags(parser)


def shrink(parser: ArgumentParser) -> None:
    flags.add_data_flags(parser, required=True)
    _add_prompt(parser)
    add = parser.add_argument
    margin = "the loss in score that the held-out rows must rule out; default: 0.03 of the scale"
    add("--margin", type=flags.amount, metavar="X", help=margin)
    add("--dry-run", action="store_true", help="show what would be run, and call no model")
    add("--test", metavar="FILE", help="held-out examples; by default most of DATA")
    add("--seed", type=int, help="for the split")
    add("--run-dir", metavar="DIR", help="where to keep the run; default: a new folder in runs/")
    flags.add_budget(parser)
    flags.add_model_flags(parser, DEFAULT_MODEL)
    flags.add_code_flags(parser)
    unused = dict.fromkeys(("val", "folds", "staleness", "max_prompt_tokens"))
    parser.set_defaults(algorithm="shrink", **unused)


def folder(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run's folder")


def resume(parser: ArgumentParser) -> None:
    folder(parser)
    trust = "run the commands that the folder names, without asking"
    parser.add_argument("--trust", action="store_true", help=trust)
    flags.add_budget(parser)
    flags.add_model_flags(parser)
    flags.add_code_flags(parser)


def fork(parser: ArgumentParser) -> None:
    resume(parser)
    add = parser.add_argument
    add("--at", type=int, metavar="VERSION", help="the pool version to start from; default: last")
    add("--seed", type=int, help="for the search")
    add("--rescore", action="store_true", help="keep only the best prompt, and score it again")
    flags.add_new_run(parser)


def check(parser: ArgumentParser) -> None:
    flags.add_model_flags(parser, "none, so give one")


def show(parser: ArgumentParser) -> None:
    folder(parser)
    add = parser.add_argument
    add("--at", type=int, metavar="VERSION", help="as it was at this pool version")
    add("--item", type=int, metavar="N", help="one proposal's story and its calls")


def runs(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that holds runs, at any depth")


def events(parser: ArgumentParser) -> None:
    folder(parser)
    add = parser.add_argument
    add("--after", type=int, default=-1, metavar="CURSOR", help="that of the last record you have")
    add("--follow", action="store_true", help="go on until the run stops")


def hint(parser: ArgumentParser) -> None:
    folder(parser)
    parser.add_argument("text", type=text, metavar="TEXT", help="the advice")


def veto(parser: ArgumentParser) -> None:
    folder(parser)
    parser.add_argument("edit", type=flags.natural, metavar="ID", help="as `show` lists it")


def replay(parser: ArgumentParser) -> None:
    folder(parser)
    add = parser.add_argument
    add("--staleness", metavar="POLICY", help="list the verdicts that this policy would change")
    add("--rescore", action="store_true", help="score the replies again by the run's own metric")
    flags.add_scoring(parser)
    parser.set_defaults(judge_model=None)


def report(parser: ArgumentParser) -> None:
    folder(parser)
    parser.add_argument("others", metavar="DIR", nargs="*", help="more runs, to compare")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: report.html in the first")


def export(parser: ArgumentParser) -> None:
    folder(parser)
    add = parser.add_argument
    add("--history", action="store_true", help="a table with a row for each item")
    add("--member", type=member, metavar="N", help="a number, or newest")
    add("-o", "--output", metavar="FILE", help="its ending sets the format")
    add("--overwrite", action="store_true", help="write the winner even over a file of your own")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the options. `handler` names the function that runs the command."""
    commands = COMMANDS if argv and argv[0] in COMMANDS else installed_commands()
    if not argv or argv[0] not in commands:
        _overview(commands).parse_args(argv)  # it prints the help, or raises
    name, *rest = argv
    typed, forms = {word.partition("=")[0] for word in rest}, commands[name].forms
    parser = parser_of(name, next((forms[flag] for flag in forms if flag in typed), commands[name]))
    if "--help-all" in typed:
        parser.common = ()
    options = _parse_optimize(parser, rest) if name == "optimize" else parser.parse_args(rest)
    if policy := getattr(options, "staleness", None):
        options.staleness = _policy(policy)
    return options


def _policy(typed: str) -> object:
    """Load a policy of the user's own. An installed one keeps its name, for the algorithm."""
    if not (policy := registry.PolicyName.parse(typed)).location:
        return typed.strip()
    from flashevolve.cli import inputs

    return inputs.own_policy(policy)


def installed_commands() -> dict[str, Command]:
    added = {name: registry.load("commands", name, hint="") for name in registry.names("commands")}
    return {"optimize": COMMANDS["optimize"], "shrink": COMMANDS["shrink"], **added, **COMMANDS}


def parser_of(name: str, command: Command) -> Parser:
    prog, summary = f"flashevolve {name}", command.summary[0].upper() + command.summary[1:]
    parser = Parser(prog=prog, description=f"{summary}.\n\nexample:\n  {prog} {command.example}")
    parser.set_defaults(handler=command.run, error_status=command.error_status)
    every = "list every flag" if command.common else argparse.SUPPRESS
    parser.add_argument("--help-all", action="help", help=every)
    pkgutil.resolve_name(command.add_arguments)(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object on stdout")
    if command.common:
        positional = (flag.action for flag in parser.flags if not flag.action.option_strings)
        names = (str(each.metavar or each.dest) for each in positional)
        parser.usage, parser.common = " ".join(["%(prog)s", *names, "[options]"]), command.common
    return parser


def _overview(commands: dict[str, Command]) -> Parser:
    from importlib import metadata

    parser = Parser(prog="flashevolve", usage="%(prog)s COMMAND [options]", description=_OVERVIEW)
    parser.epilog = "`flashevolve COMMAND --help` lists a command's flags."
    version = f"flashevolve {metadata.version('flashevolve')}"
    parser.add_argument("--version", action="version", version=version)
    choices = parser.add_subparsers(title="commands", required=True)
    for name, command in commands.items():
        choices.add_parser(name, help=command.summary)
    return parser


def _parse_optimize(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    """Parse the flags of `optimize` and of its algorithm, with a `--config` file as defaults."""
    named = _named_algorithm(parser.prog, argv)
    if named or not {"-h", "--help"} & {*argv}:  # the brief help imports no algorithm unasked
        _add_algorithm(parser, named, list_others="--help-all" in argv)
    if named and (unknown := parser.parse_known_args(argv)[1]):
        advice = f"See: {parser.prog} --algorithm {named} --help-all"
        raise ConfigError(f"unrecognized arguments: {' '.join(unknown)}. {advice}")
    options = parser.parse_args(argv)
    if options.config is not None:
        parser.set_defaults(**_settings(parser, options))
        options = parser.parse_args(argv)
    if options.data is None:
        parser.error("name the examples: give DATA, or set `data` in a --config file")
    return options


def _named_algorithm(prog: str, argv: Sequence[str]) -> str | None:
    """Return the algorithm that a flag, the settings file or the earlier run names, if any."""
    early = Parser(prog=prog, add_help=False)
    early.add_argument("--algorithm")
    early.add_argument("--config")
    early.add_argument("--from", dest="earlier")
    found = early.parse_known_args(argv)[0]
    name: str | None = found.algorithm
    if found.config and not name:
        from flashevolve.cli.settings import algorithm_in

        name = algorithm_in(found.config)
    if found.earlier and not name:
        from flashevolve.cli.optimize import EarlierRun

        name = EarlierRun.read(found.earlier).settings["algorithm"]
    return name


def _add_algorithm(parser: Parser, named: str | None, *, list_others: bool) -> None:
    from flashevolve.algorithm import algorithm_named, default_algorithm

    name, before = named or default_algorithm(), len(parser.flags)
    algorithm_named(name).add_arguments(parser.add_argument_group(name))
    if parser.common:
        parser.common = [*parser.common, *(flag.names[0] for flag in parser.flags[before:])]
    if list_others:
        names = (n for n in registry.names("algorithms") if not algorithm_named(n).has_own_command)
        parser.epilog = f"algorithms: {', '.join(names)}; the default is {default_algorithm()}"


def _settings(parser: Parser, options: argparse.Namespace) -> dict[str, Any]:
    from flashevolve.cli.settings import read_settings

    settings = read_settings(options.config, parser.flags)
    # A repeatable flag would be appended to the file's list.
    return {k: v for k, v in settings.items() if not (isinstance(v, list) and getattr(options, k))}
