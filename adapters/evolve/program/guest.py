"""Runs the user's evaluator on one program, as OpenEvolve would. This script runs in the sandbox.

It reads a request as JSON on standard input, and writes a line of JSON as it starts, before each
stage and after it. What the evaluator and the program print goes to standard error.

The request holds a token that starts each of those lines. A program that runs in a process of its
own can get neither the token nor the descriptor, so it cannot report a score.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import faulthandler
import importlib.util
import inspect
import json
import numbers
import os
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_MAX_ENTRIES, _MAX_TEXT = 60, 4_000
_MAX_FRAMES = 8
_SET_DUMPABLE = 4  # an option of prctl


@dataclasses.dataclass
class EvaluationResult:
    """Stands in for OpenEvolve's class of this name, which evaluators import."""

    metrics: dict[str, Any]
    artifacts: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_dict(cls, metrics: dict[str, Any]) -> EvaluationResult:
        return cls(metrics)

    def to_dict(self) -> dict[str, Any]:
        return self.metrics

    def has_artifacts(self) -> bool:
        return bool(self.artifacts)

    def get_artifact_keys(self) -> list[str]:
        return list(self.artifacts)


def _stand_in_for_openevolve() -> None:
    """Make the import of `EvaluationResult` work. The real package would load its model clients."""
    module = types.ModuleType("openevolve.evaluation_result")
    vars(module)["EvaluationResult"] = EvaluationResult
    sys.modules[module.__name__] = module
    if importlib.util.find_spec("openevolve") is None:
        package = sys.modules["openevolve"] = types.ModuleType("openevolve")
        vars(package).update(__path__=[], evaluation_result=module)


def _load(path: Path) -> types.ModuleType:
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    _stand_in_for_openevolve()
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)  # pickle and dataclasses look it up
    spec.loader.exec_module(module)
    return module


def _enter_copy_of(folder: Path) -> None:
    """Work among links to the evaluator's files, so that relative paths can be read and made."""
    (work := Path("work").absolute()).mkdir()
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            (work / entry.name).symlink_to(entry)
    os.chdir(work)


def _value(value: Any) -> bool | float | str:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # of numpy, torch or jax
        value = value.item()
    if isinstance(value, numbers.Number) and not isinstance(value, complex):
        return value if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    half = _MAX_TEXT // 2
    return text if len(text) <= _MAX_TEXT else f"{text[:half]} [...] {text[-half:]}"


def _entries(entries: Mapping[Any, Any]) -> dict[str, bool | float | str]:
    names = sorted(entries, key=lambda name: name != "combined_score")[:_MAX_ENTRIES]
    return {str(name)[:100]: _value(entries[name]) for name in names if entries[name] is not None}


def _parts(result: Any) -> dict[str, Any]:
    if isinstance(result, numbers.Real) and not isinstance(result, bool):
        result = {"combined_score": result}
    if hasattr(result, "metrics"):
        result = {"metrics": result.metrics, "artifacts": getattr(result, "artifacts", {})}
    if not isinstance(result, Mapping):
        raise TypeError(f"the evaluator returned {type(result).__name__}, not a dict of metrics")
    nested = {k: result[k] for k in ("metrics", "artifacts") if isinstance(result.get(k), Mapping)}
    flat = {name: value for name, value in result.items() if name not in nested}
    metrics = {**nested.get("metrics", {}), **flat}
    return {"metrics": _entries(metrics), "artifacts": _entries(nested.get("artifacts", {}))}


def _reaches(metrics: Mapping[str, Any], threshold: float) -> bool:
    if isinstance(score := metrics.get("combined_score"), float):
        return score >= threshold
    values = [x for name, x in metrics.items() if name != "error" and isinstance(x, float)]
    return bool(values) and sum(values) / len(values) >= threshold


def _evaluate(request: dict[str, Any], say: Callable[..., None]) -> None:
    def begin(stage: str) -> None:
        say(stage=stage)
        # It needs no interpreter lock, and shows where the time went.
        faulthandler.dump_traceback_later(request["seconds"], exit=True)

    path, program = Path(request["evaluator"]), Path(f"program{request['suffix']}").absolute()
    program.write_text(request["program"], "utf-8", "backslashreplace")
    _enter_copy_of(path.parent)
    begin("loading the evaluator")
    module, thresholds = _load(path), request["thresholds"]
    stages = ["evaluate"]
    if thresholds is not None and hasattr(module, "evaluate_stage1"):
        stages = [f"evaluate_stage{number}" for number in (1, 2, 3)][: len(thresholds) + 1]
    if not hasattr(module, stages[0]):
        raise TypeError(f"{path.name} must define evaluate(program_path)")
    metrics: dict[str, Any] = {}
    for done, stage in enumerate(stages):
        if done and not (hasattr(module, stage) and _reaches(metrics, thresholds[done - 1])):
            break
        begin(stage)
        arguments = request["arguments"] if stage == "evaluate" else {}  # as in OpenEvolve
        if inspect.iscoroutine(result := getattr(module, stage)(str(program), **arguments)):
            result = __import__("asyncio").run(result)  # importing it takes a while
        say(**(parts := _parts(result)))
        metrics.update(parts["metrics"])


def _set_inspectable(allowed: bool) -> None:
    """Open or close this process's memory and descriptors to the user's other processes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_DUMPABLE, *map(ctypes.c_ulong, (allowed, 0, 0, 0)))


def main() -> None:
    request = json.load(sys.stdin)
    os.ftruncate(0, 0)  # standard input is a file, which children inherit
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _set_inspectable(False)

    def in_fork() -> None:
        out.close()
        _set_inspectable(True)  # so that the pages that it shares are counted once

    os.register_at_fork(after_in_child=in_fork)

    def say(**message: Any) -> None:
        if not out.closed:  # as it is in a fork that has run on past its work
            print(f"\n{request['token']}{json.dumps(message)}", file=out, flush=True)

    say(stage="starting")
    try:
        _evaluate(request, say)
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [x for x in frames if x.filename != __file__ and x.filename[0] != "<"]
        lines = traceback.format_list(theirs[-_MAX_FRAMES:])
        say(error=_value("".join(lines + traceback.format_exception_only(error)).rstrip()))
    say(done=True)
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(0)  # a thread that the program left running must not hold up the result


if __name__ == "__main__":
    main()
