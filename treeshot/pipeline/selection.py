"""The result of the pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from treeshot.evidence import Evidence
from treeshot.models.contract import Usage
from treeshot.pipeline.trace import Trace
from treeshot.settings.defaults import DEFAULT_SHOT_FORMAT, NO_RERANKER
from treeshot.settings.selection import ShotFormat
from treeshot.types import Example, Hit


@dataclass(frozen=True, slots=True)
class Selection:
    """The shots and the evidence for a request."""

    rerank: str = NO_RERANKER
    """The reranker whose result was used."""
    candidates: Sequence[Hit] = ()
    hits: Sequence[Hit] = ()
    shot_format: ShotFormat = DEFAULT_SHOT_FORMAT
    evidence: Sequence[Evidence] = ()
    """The sources' conclusions, then the other items from best to worst."""
    usage: Usage = field(default_factory=Usage)
    stage_usage: Mapping[str, Usage] = field(default_factory=dict)
    rounds: int = 0
    """The length of the longest chain of sequential model calls."""
    reranker_details: Any = None
    """The reranker's search tree or scores, as JSON data."""
    source_details: Mapping[str, Any] = field(default_factory=dict)
    """Each source's diagnostics, as JSON data."""
    trace: Trace = field(default_factory=Trace)
    """The pipeline's stages. The request's other stages are in `Augmentation.trace`."""

    @property
    def examples(self) -> list[Example]:
        return [hit.example for hit in self.hits]

    @property
    def is_empty(self) -> bool:
        return not self.hits and not self.evidence

    def with_content(self, hits: Sequence[Hit], evidence: Sequence[Evidence]) -> Selection:
        return replace(
            self, hits=hits, evidence=evidence, rerank=self.rerank if hits or evidence else NO_RERANKER
        )

    def with_shots_of(self, other: Selection) -> Selection:
        """Return this selection's evidence, the shots of `other` if it has any, and the usage and trace of both."""
        return replace(
            other if other.hits else self,
            evidence=self.evidence,
            source_details=self.source_details,
            usage=self.usage + other.usage,
            stage_usage={**self.stage_usage, **other.stage_usage},
            rounds=max(self.rounds, other.rounds),
            trace=Trace(
                [*other.trace.fallbacks, *self.trace.fallbacks], self.trace.seconds | other.trace.seconds
            ),
        )


def remove_images(hit: Hit) -> Hit:
    return replace(hit, example=replace(hit.example, problem=replace(hit.example.problem, images=())))
