"""Settings for the two tree-search rerankers."""

from pydantic import Field

from treeshot.settings.section import SettingsSection


class RctsSettings(SettingsSection):
    """The `rcts` reranker: tree search over shot sequences, with the RCTS paper's rewards."""

    rollouts: int = Field(default=10, ge=1)
    """Maximum number of rollouts in one search. The default is the paper's."""
    children: int = Field(default=3, ge=1)
    """Number of children at which a node is fully expanded. The default is the paper's."""
    exploration: float = Field(default=0.5, ge=0)
    """The exploration constant of UCT. The default is the paper's."""
    alpha: float = Field(default=0.2, ge=0, le=1)
    """Weight of the self reward. The mutual reward has weight `1 - alpha`."""
    self_samples: int = Field(default=5, ge=1)
    """Number of answers sampled for the self reward."""
    mutual_questions: int = Field(default=5, ge=1)
    """Number of nearest examples whose questions are asked for the mutual reward."""
    mutual_samples: int = Field(default=1, ge=1)
    """Number of answers sampled for each question of the mutual reward."""
    temperature: float = Field(default=0.8, ge=0)
    """Sampling temperature for both rewards."""
    early_stop: bool = True
    """Whether to stop if the first branches give the same answer as the prompt without shots."""
    deadline_ms: int = Field(default=600_000, ge=1)
    """Time limit in milliseconds for a request that uses `rcts`. It replaces the top-level `deadline_ms`."""


class MctsSettings(SettingsSection):
    """The `mcts` reranker: tree search that starts from the nearest examples' vote."""

    sure: float = Field(default=0.85, gt=0)
    """Calibrated vote probability at or above which the search is skipped, and the nearest examples with that
    answer are used. A value above 1, such as 2, disables this shortcut."""
    settled: float = Field(default=0.7, gt=0)
    """The search stops when some branch gives the most probable answer, and that answer has at least this
    probability or is the only one given."""
    scorer_weight: float = Field(default=0.5, ge=0)
    """Weight of the scorer's answers relative to the nearest examples' vote."""
    trials: bool = True
    """Whether to test on solved examples if shots help, when the vote is weak, and to send none where they do
    harm. If false, the shots depend on the query alone."""
    stress: bool = True
    """Whether shots that are picked for the vote's answer may list the query's options and be followed by an
    exchange that states that answer. This applies only if another option shares a word with the answer."""
    waves: int = Field(default=3, ge=1)
    """Maximum number of search rounds."""
    rollouts: int = Field(default=2, ge=0)
    """Maximum number of rollouts in one search, over all rounds."""
    width: int = Field(default=2, ge=1)
    """Number of nodes expanded concurrently in one round."""
    children: int = Field(default=3, ge=1)
    """Number of children at which a node is fully expanded."""
    exploration: float = Field(default=0.5, ge=0)
    """The exploration constant of UCT."""
