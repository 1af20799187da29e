"""Adds the flags that name and set up the models, and applies them."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from flashevolve.cli.flags import amount, bounded, given, price, text, whole
from flashevolve.cli.terminal import note
from flashevolve.errors import ConfigError

if TYPE_CHECKING:
    from flashevolve.models.model import Model

_PREFIXES = {"task": "", "reflection": "reflection-", "judge": "judge-"}
_USES = {
    "reflection": "writes the new prompts; default: --model",
    "judge": "scores replies where a model is the metric; default: --reflection-model",
}
_SWITCH = {"on": True, "true": True, "off": False, "false": False}

_temperature = bounded(float, "a number, 0 or above", lambda value: value >= 0)
_share = bounded(float, "a number above 0 and at most 1", lambda value: 0 < value <= 1)


def _switch(typed: str) -> bool:
    if typed.lower() not in _SWITCH:
        raise argparse.ArgumentTypeError(f"must be on or off, got {typed}")
    return _SWITCH[typed.lower()]


def _fields(typed: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text(typed)), dict):
            return value
    # What was typed is not quoted, since it may hold a key.
    raise argparse.ArgumentTypeError("""must be a JSON object, as in '{"top_k": 20}'""")


READ_AS_JSON = frozenset({_temperature, _share, _switch, _fields})
"""Types of flag that can be given any value of a settings file, written as JSON."""


def add_to(
    parser: argparse.ArgumentParser,
    default: str = "as recorded",
    roles: Collection[str] = tuple(_PREFIXES),
    model_action: str = "store",
) -> None:
    """Add `--model`, and the flags of each role. `default` is for the help only."""
    add = parser.add_argument_group("models").add_argument
    named = f"PROVIDER/NAME, as in openai/gpt-6-luna; default: {default}"
    add("--model", action=model_action, metavar="NAME", help=named)
    for role in (role for role in roles if role in _USES):
        add(f"--{role}-model", metavar="NAME", help=_USES[role])
    add("--concurrency", type=whole, metavar="N", help="default: found by itself")
    add("--timeout", type=amount, metavar="S", help="for one call; default: 1200")
    for role in roles:
        prefix = _PREFIXES[role]
        add = parser.add_argument_group(f"settings of the {role} model").add_argument
        add(f"--{prefix}reply-tokens", type=whole, metavar="N", help="the limit on one reply")
        add(f"--{prefix}temperature", type=_temperature, metavar="T", help="0 is greedy")
        add(f"--{prefix}top-p", type=_share, metavar="P", help="sample from this top share")
        add(f"--{prefix}thinking", type=_switch, metavar="on|off", help="reasoning before a reply")
        add(f"--{prefix}extra-body", type=_fields, metavar="JSON", help="more fields to send")
        add(f"--{prefix}price", type=price, metavar="IN,OUT", help="of a million tokens")


def named(options: argparse.Namespace, default: str, *, judge: bool = False) -> dict[str, Model]:
    """Return the models that the flags name. A judge is among them if named or asked for."""
    from flashevolve.models.model import Model  # not for `--help`

    names = {"task": options.model or default}
    names["reflection"] = getattr(options, "reflection_model", None) or names["task"]
    if (judging := getattr(options, "judge_model", None)) or judge:
        names["judge"] = judging or names["reflection"]
    return {role: Model(name) for role, name in names.items()}


def applied(models: Mapping[str, Model], options: argparse.Namespace) -> dict[str, Model]:
    """Return the models with their flags' settings. Roles with one model share its price."""
    import attrs  # not for `--help`

    shared = given(concurrency=options.concurrency, timeout=options.timeout)
    if "task" not in models and len({str(model.source) for model in models.values()}) == 1:
        shared |= given(price=_flag(options, "task", "price"))
    prices: dict[str, Any] = {}
    for role, model in models.items():
        prices[str(model.source)] = prices.get(str(model.source)) or _flag(options, role, "price")
    return {
        role: attrs.evolve(
            model, **shared | _settings(role, model, options, prices[str(model.source)])
        )
        for role, model in models.items()
    }


def check_prices(models: Mapping[str, Model], *, is_capped: bool) -> None:
    """Refuse a cap on cost if a price is unknown, and warn if a cost will be only a part."""
    from flashevolve.models.prices import price_of  # not for `--help`

    prices = {role: price_of(model) for role, model in models.items() if role in _PREFIXES}
    for role in (role for role in prices if prices[role] is None):
        name = source if isinstance(source := models[role].source, str) else f"the {role} model"
        wanted = f"{price_flag(role)} IN,OUT, the prices of a million tokens"
        if is_capped:
            raise ConfigError(
                f"--max-cost needs {wanted}, since none are known for {name}. Give 0,0 if it is "
                "free."
            )
        if any(each and each.output for each in prices.values()):
            note(f"warning: costs leave out {name}. To count it, give {wanted}.")


def price_flag(role: str) -> str:
    return f"--{_PREFIXES[role]}price"


def _flag(options: argparse.Namespace, role: str, name: str) -> Any:
    """Return the value of a role's flag, or None if it is unset or the command lacks it."""
    if role.startswith("agent-") and name == "price":  # an agent names its own models
        role = "task"
    prefix = _PREFIXES.get(role, f"{role}-")
    return getattr(options, prefix.replace("-", "_") + name, None)


def _settings(
    role: str, model: Model, options: argparse.Namespace, shared_price: object
) -> dict[str, Any]:
    def flag(name: str) -> Any:
        return _flag(options, role, name)

    extra = model.extra if flag("extra_body") is None else flag("extra_body")
    return given(
        max_tokens=flag("reply_tokens"),
        temperature=flag("temperature"),
        thinking=flag("thinking"),
        extra={**extra, **given(top_p=flag("top_p"))},
        price=flag("price") or shared_price,
    )
