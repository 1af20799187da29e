"""The names, signatures and flags of release 0.1, which later releases may only add to."""

import json
from pathlib import Path

import pytest
import surface

KEPT = Path(__file__).parent / "release_0_1"
NAMES = json.loads((KEPT / "names.json").read_text())
FLAGS = json.loads((KEPT / "flags.json").read_text())


def broken_calls(was, now):
    """The ways in which a call that suited the parameters `was` would fail or change."""
    was, now = ([each.split(" ", 2) for each in given] for given in (was, now))
    by_name = {name: (kind, default) for name, kind, default in now}
    for place, (name, kind, default) in enumerate(was):
        kind_now, default_now = by_name.get(name, ("", ""))
        if kind_now not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is gone, or is passed another way"
        elif kind.startswith("POSITIONAL") and name not in [x[0] for x in now[place : place + 1]]:
            yield f"{name} has moved"
        elif default not in ("required", default_now):
            yield f"{name} defaulted to {default}, and now to {default_now}"
    for name, (kind, default) in by_name.items():
        if default == "required" and "VAR_" not in kind and name not in [x[0] for x in was]:
            yield f"{name} is new, and has no default"


@pytest.mark.parametrize("module", sorted({path.split(":")[0] for path in NAMES}))
def test_the_names_in_its_manual_remain_and_take_the_same_calls(module):
    if module.endswith("dspy"):
        pytest.importorskip("dspy")
    faults = []
    for path in (path for path in NAMES if path.startswith(f"{module}:")):
        now = surface.find(path)
        if was := NAMES[path]:
            faults += [f"{path}: {fault}" for fault in broken_calls(was, surface.parameters(now))]
    assert faults == []


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command):
    now = surface.flags(command)
    assert set(FLAGS[command]) <= set(now)
    for flag, was in FLAGS[command].items():
        assert now[flag]["values"] in (
            was["values"],
            *{None: "?+*", "?": "*"}.get(was["values"], ""),
        )
        if now[flag]["choices"]:
            assert set(was["choices"] or ["any value"]) <= set(now[flag]["choices"]), flag


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, d=2, *, c=None, e=0: 0, False),
        (lambda a=0, b=1, c=None: 0, False),
        (lambda a, d=2, b=1, *, c=None: 0, True),
        (lambda a, b=2, *, c=None: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, *, b=1, c=None: 0, True),
        (lambda a, b=1, *, c=None, d: 0, True),
    ],
)
def test_only_additions_pass_the_comparison(changed, breaks):
    was = surface.parameters(lambda a, b=1, *, c=None: 0)
    assert bool(list(broken_calls(was, surface.parameters(changed)))) == breaks
