"""Maps the names that logs use for our classes to today's classes and fields.

Data is migrated, and code never is: whichever release wrote an id, it means today's class. When a
class moves, change its place in `CLASSES`. When it loses or renames a field, say so in `FIELDS`.
A class that is not listed is logged by its import path, as a user's is, and so cannot move.
"""
# ruff: noqa: E501 (a line for each id)

import pkgutil
from collections.abc import Mapping
from typing import Any

from flashevolve.errors import ConfigError
from flashevolve.values import Json

CLASSES: Mapping[str, str] = {
    "flashevolve.adapters.ace.generator:Generator": "adapters.ace.roles:Generator",
    "flashevolve.adapters.ace.workflow:Ace": "adapters.ace.workflow:Ace",
    "flashevolve:playbook-task": "adapters.ace.workflow:PlaybookTask",
    "flashevolve:agent-evaluation": "scoring.evaluation:Evaluation",
    "flashevolve:agent-search": "adapters.evolve.agent.api:AgentSearch",
    "flashevolve:agent-edit-search": "adapters.evolve.agent.api:AgentSearch",
    "flashevolve:agent-file-check": "adapters.evolve.agent.files:FileCheck",
    "flashevolve:agent-project": "adapters.evolve.agent.project:Project",
    "flashevolve:agent-runner": "adapters.evolve.agent.runner:Runner",
    "flashevolve:agent-task": "adapters.evolve.agent.runner:AgentTask",
    "flashevolve:program-evaluator": "adapters.evolve.program.evaluator:Evaluator",
    "flashevolve:program-search": "adapters.evolve.program.workflow:ProgramSearch",
    "flashevolve:rebase-if-overtaken": "adapters.evolve.program.workflow:RebaseIfOvertaken",
    "flashevolve.adapters.gepa.workflow:Gepa": "adapters.gepa.paper.workflow:Gepa",
    "flashevolve:lesson-search": "search.workflow:EditSearch",
    "flashevolve:edit-search": "search.workflow:EditSearch",
    "flashevolve.adapters.gepa.dropin.steered:Steered": "adapters.gepa.strategies:Steered",
    "flashevolve.adapters.meta_harness.agent:Agent": "adapters.meta_harness.candidates:Agent",
    "flashevolve.adapters.meta_harness.sandbox:Limits": "adapters.meta_harness.sandbox:Limits",
    "flashevolve.adapters.meta_harness.sandbox:Sandbox": "adapters.meta_harness.sandbox:Sandbox",
    "flashevolve.adapters.meta_harness.sessions:Training": "adapters.meta_harness.evaluation:Training",
    "flashevolve.adapters.meta_harness.task:Task": "adapters.meta_harness.evaluation:HarnessRows",
    "flashevolve.adapters.meta_harness.workflow:MetaHarness": "adapters.meta_harness.workflow:MetaHarness",
    "flashevolve:harness-task": "adapters.meta_harness.workflow:HarnessTask",
    "flashevolve:assertions": "metrics.assertions:Assertions",
    "flashevolve:scaled": "metrics.base:Scaled",
    "flashevolve:judge": "metrics.judge:Judge",
    "flashevolve:items": "metrics.structured:Items",
    "flashevolve:json-fields": "metrics.structured:JsonFields",
    "flashevolve:choice": "metrics.text:Choice",
    "flashevolve:math": "metrics.text:Math",
    "flashevolve.data.metrics:Contains": "metrics.text:Contains",
    "flashevolve.data.metrics:Exact": "metrics.text:Exact",
    "flashevolve.data.metrics:Label": "metrics.text:Label",
    "flashevolve.data.metrics:Number": "metrics.text:Number",
    "flashevolve.policies.control:Adaptive": "policies.control:Adaptive",
    "flashevolve.policies.early_stop:EarlyStop": "policies.speculation:EarlyStop",
    "flashevolve.policies.speculation:Reordering": "policies.speculation:Reordering",
    "flashevolve.policies.speculation:Speculation": "policies.speculation:Speculation",
    "flashevolve.policies.staleness:Full": "policies.staleness:Full",
    "flashevolve.policies.staleness:Guarded": "policies.staleness:Guarded",
    "flashevolve.policies.staleness:Reflective": "policies.staleness:Reflective",
    "flashevolve:evaluation": "scoring.evaluation:Evaluation",
    "flashevolve.adapters.gepa.tasks:AdapterTask": "tasks.task:AdapterTask",
    "flashevolve.adapters.gepa.tasks:PromptTask": "tasks.task:PromptTask",
    "flashevolve.testing.toy:Toy": "testing.simulation:Toy",
}
"""Each id, and its class's place inside the package. Of several ids, new logs get the last."""

FIELDS: Mapping[str, Mapping[str, str | None]] = {
    "flashevolve.adapters.gepa.workflow:Gepa": {"publish_merges": None},
    "flashevolve.adapters.gepa.dropin.steered:Steered": {"publish_merges": None},
    # Their minibatch counted rows. Today's is the most failed examples that a reflection is shown.
    "flashevolve:lesson-search": {"minibatch": None},
    "flashevolve:agent-search": {"minibatch": None},
}
"""By id, the fields that old logs have: today's name for each, or None if it is gone."""

_IDS = {f"flashevolve.{place}": id for id, place in CLASSES.items()}


def id_of(path: str) -> str:
    """Return the name that a log gives to the class or function at `module:name`."""
    return _IDS.get(path, path)


def is_ours(id: str) -> bool:
    return id.startswith(("flashevolve.", "flashevolve:"))


def class_with(id: str) -> Any:
    """Import one of our classes, or return None if the table does not list it."""
    if id in CLASSES:
        return pkgutil.resolve_name(f"flashevolve.{CLASSES[id]}")
    if id.startswith("flashevolve:"):
        raise ConfigError(f"this release has no {id}. Use the release that recorded the run")
    return None


def migrated(described: dict[str, Json]) -> dict[str, Json]:
    """Give one described instance today's id and field names. What it holds is left as it is."""
    id = described["@type"]
    if id not in CLASSES:
        return described
    names = {"@behaviour": None, **FIELDS.get(id, {})}
    fields = {name: value for old, value in described.items() if (name := names.get(old, old))}
    return {**fields, "@type": id_of(f"flashevolve.{CLASSES[id]}")}
