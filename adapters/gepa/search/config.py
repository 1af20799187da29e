"""The lesson search's data and settings."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable

import attrs

from flashevolve.budget import whole
from flashevolve.errors import ConfigError
from flashevolve.policies import Reflective
from flashevolve.policy import StalenessPolicy
from flashevolve.pool import Artifact
from flashevolve.tasks.guards import broken_template, count_tokens
from flashevolve.tasks.task import Split, Task
from flashevolve.workflow import Workflow

TRIAL_ROWS = 8

_REFLECTIVE: StalenessPolicy | None = Reflective()


def _check_hint(_: object, __: object, hint: str | None) -> None:
    if not isinstance(hint, str | None):
        raise ConfigError(f"hint must be text, such as 'Keep it formal.', got {hint!r}")


@attrs.frozen(kw_only=True)
class SearchConfig(Workflow):
    """The fields of `LessonSearch`.

    A reflection is shown up to `minibatch` misses, and is told the `hint`. No candidate has more
    than `max_prompt_tokens`. The components named in `whole`, such as code, are only ever replaced
    whole. `check(component, text)` is a pure value that gives a reason against a text, or None.
    With `compact`, the reflection model is tiny, and each reply replaces a component whole.
    """

    task: Task
    staleness: StalenessPolicy | None = attrs.field(
        default=_REFLECTIVE, validator=attrs.fields(Workflow).staleness.validator
    )
    max_live: int = attrs.field(default=64, validator=whole)
    minibatch: int = attrs.field(default=8, validator=whole)
    perfect_score: float = 1.0
    hint: str | None = attrs.field(default=None, validator=_check_hint)
    max_prompt_tokens: int | None = attrs.field(default=None, validator=whole)
    whole: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...])
    check: Callable[[str, str], str | None] | None = None
    compact: bool = False

    @functools.cached_property
    def val_rows(self) -> range:
        """The validation rows' numbers, which follow the training rows' unless they are those."""
        first = 0 if self.task.train == self.task.val else len(self.task.train)
        return range(first, first + len(self.task.val))

    @functools.cached_property
    def whole_components(self) -> tuple[str, ...]:
        """The components that are not prose, and so have no blocks to edit."""
        return tuple(
            name for name, text in self.seed.items() if name in self.whole or _is_json(text)
        )

    def locate(self, row: int) -> tuple[Split, int]:
        """Return a row's split, and its index there."""
        size = len(self.task.train)
        return ("train", row) if row < size else ("val", row - size)

    def fits(self, artifact: Artifact) -> bool:
        """Say whether an artifact is within the size cap."""
        cap = self.max_prompt_tokens
        return cap is None or count_tokens("\n\n".join(artifact.values())) <= cap

    def objection(self, component: str, text: str) -> str | None:
        """Say why a component may not have this text, if it may not."""
        if not text.strip() and self.seed[component].strip():
            return "it is empty"
        broken = None if component in self.whole else broken_template(self.seed[component], text)
        return broken or (self.check(component, text) if self.check else None)


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False
