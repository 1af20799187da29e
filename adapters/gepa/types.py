"""Defines the values that gepa shares with users' code, so that it need not be installed."""

from __future__ import annotations

import base64
import dataclasses
import mimetypes
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from flashevolve.errors import ConfigError

Row = TypeVar("Row", contravariant=True)
Trajectory = TypeVar("Trajectory")
Output = TypeVar("Output")


@dataclasses.dataclass
class EvaluationBatch(Generic[Trajectory, Output]):
    """Holds what an adapter's `evaluate` returns: an output and a score for each row."""

    outputs: list[Output]
    scores: list[float]
    trajectories: list[Trajectory] | None = None
    objective_scores: list[dict[str, float]] | None = None
    num_metric_calls: int | None = None


class EvaluationResult(NamedTuple):
    """Holds what an `evaluator` may return."""

    score: float
    feedback: str
    objective_scores: dict[str, float] | None = None


class GEPAAdapter(Protocol[Row, Trajectory, Output]):
    """Runs a candidate on rows, and says what the reflection model should be shown of that."""

    propose_new_texts: Callable[..., dict[str, str]] | None = None

    def evaluate(
        self, batch: Sequence[Row], candidate: dict[str, str], capture_traces: bool = False
    ) -> EvaluationBatch[Trajectory, Output]: ...

    def make_reflective_dataset(
        self,
        candidate: dict[str, str],
        eval_batch: EvaluationBatch[Trajectory, Output],
        components_to_update: list[str],
    ) -> Mapping[str, Sequence[Mapping[str, Any]]]: ...


@dataclasses.dataclass
class SubsampleEvaluation:
    scores: list[float]
    outputs: list[Any]
    objective_scores: list[dict[str, float]] | None
    trajectories: list[Any] | None


@dataclasses.dataclass
class CandidateProposal:
    """Holds what an acceptance criterion or a selection strategy is shown."""

    candidate: dict[str, str]
    parent_program_ids: list[int]
    subsample_indices: list[Any]
    subsample_scores_before: list[float]
    subsample_scores_after: list[float]
    eval_before: SubsampleEvaluation
    eval_after: SubsampleEvaluation
    tag: str = "reflective_mutation"
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Image:
    """Stands for an image in side information or a reflective record, as `gepa.Image` does.

    Give one of `url`, `path` and `base64_data`. The last needs a `media_type` such as "image/png".
    """

    url: str | None = None
    path: str | Path | None = None
    base64_data: str | None = dataclasses.field(default=None, repr=False)
    media_type: str | None = None

    def __post_init__(self) -> None:
        if [self.url, self.path, self.base64_data].count(None) != 2:
            raise ConfigError("an Image takes one of url, path and base64_data")
        if self.base64_data is not None and not self.media_type:
            raise ConfigError("an Image's base64_data needs a media_type, such as 'image/png'")

    def to_openai_content_part(self) -> dict[str, Any]:
        data, kind = self.base64_data, self.media_type
        if self.path is not None:
            data = base64.b64encode(Path(self.path).read_bytes()).decode()
            kind = kind or mimetypes.guess_type(self.path)[0] or "image/png"
        return {"type": "image_url", "image_url": {"url": self.url or f"data:{kind};base64,{data}"}}
