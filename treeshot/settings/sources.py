"""Settings for the `graph` and `hmrag` evidence sources."""

from typing import Literal

from pydantic import Field

from treeshot.settings.section import SettingsSection
from treeshot.settings.web import WebSettings


class GraphSourceSettings(SettingsSection):
    """The `graph` source, which returns triples about the entities in a question."""

    threshold: float = Field(default=0.55, ge=-1, le=2)
    """Minimum relevance of a triple to the question."""
    top_k: int = Field(default=4, ge=1, le=100)
    """Maximum number of triples selected by relevance."""
    neighbours: int = Field(default=4, ge=0, le=100)
    """Maximum number of additional triples, one hop beyond the selected ones."""


class HmragSettings(SettingsSection):
    """The `hmrag` source, which queries several sources and takes a vote among their answers."""

    sources: tuple[Literal["vector", "graph", "web"], ...] | None = Field(default=None, min_length=1)
    """Sources to query. If unset: `vector` and `graph`, and also `web` if it is configured and enabled, and
    `allowed_sources` is unset or lists it. Listing `web` here does not enable it."""
    decompose: bool = True
    """Whether a compound question is decomposed into sub-questions."""
    threshold: float = Field(default=0.7, ge=0, le=1)
    """Minimum similarity at which two answers agree."""
    rouge_weight: float = Field(default=0.5, ge=0, le=1)
    """Weight of ROUGE-L in the similarity of two answers. BLEU has weight `1 - rouge_weight`."""
    merge: bool = False
    """Whether the scorer merges answers that agree but differ in wording, which adds a round of model calls.
    If false, the answer with the most support is used."""
    answer_tokens: int = Field(default=48, ge=1)
    """Maximum length of a source's answer in tokens. A truncated answer has no vote."""


class SourceSettings(SettingsSection):
    graph: GraphSourceSettings = GraphSourceSettings()
    hmrag: HmragSettings = HmragSettings()
    web: WebSettings = WebSettings()
