"""Settings for selecting and rendering shots and evidence."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import NoDecode

from treeshot.settings.searches import MctsSettings, RctsSettings
from treeshot.settings.section import SettingsSection

ShotFormat = Literal["reasoned", "answers", "quoted"]


def parse_source_names(value: object) -> tuple[str, ...] | None:
    """Parse a list, or a delimited string, into unique lower-case names. Return None if there are none."""
    return tuple(dict.fromkeys(re.findall(r"[^\s,+;()\[\]'\"]+", str(value or "").lower()))) or None


SourceNames = Annotated[tuple[str, ...] | None, NoDecode, BeforeValidator(parse_source_names)]
AllowedNames = Annotated[
    tuple[str, ...] | None,
    NoDecode,
    BeforeValidator(lambda value: None if value is None else parse_source_names(value) or ()),
]
"""An allowlist: an empty list allows no name, and None allows every name."""


class SelectionSettings(SettingsSection):
    """Shots and evidence."""

    sources: SourceNames = None
    """Sources for requests that name none: `examples`, `vector`, `web`, `graph`, `hmrag`, `kbqa` or a
    plugin's name. If unset, the collection's default applies, and otherwise `examples`."""
    rerank: str | None = None
    """Reranker for requests that name none: `mcts`, `rcts`, `utility`, `off` for similarity order, or a
    plugin's name. If unset, the collection's default applies, and otherwise `mcts`."""
    shots: int | None = Field(default=None, ge=0)
    """Number of shots for requests that specify none. 0 disables examples, but not evidence. If unset, the
    collection's default applies, and otherwise 3."""
    shot_format: ShotFormat | None = None
    """Shot format for requests that specify none. `reasoned` shows each example's reasoning and answer,
    `answers` omits the reasoning, and `quoted` puts all shots in one user turn as reference material. If
    unset, the collection's default applies, and otherwise `reasoned`."""

    max_shots: int = Field(default=8, ge=0)
    """Maximum number of shots that a request may ask for."""
    max_evidence: int = Field(default=20, ge=1)
    """Maximum number of evidence items added to a request, over all sources."""
    floor: bool = True
    """Whether to drop examples below the collection's calibrated similarity threshold as unrelated."""
    deadline_ms: int = Field(default=20_000, ge=1)
    """Time limit in milliseconds for all stages of a request together: parsing, images, queues, encoding,
    retrieval and search. The wait for start-up is not counted."""
    retrieval_timeout_ms: int = Field(default=10_000, ge=1)
    """Time limit in milliseconds for encoding and retrieval, within `deadline_ms`."""
    reply_tokens: int = Field(default=512, ge=1)
    """Maximum length in tokens of a scorer's response, and of the target's response in `treeshot eval`."""
    seed: int = 0
    """Random seed. Together with the query, it determines every random draw."""
    mcts: MctsSettings = MctsSettings()
    rcts: RctsSettings = RctsSettings()
