"""Settings for question answering over a knowledge graph."""

from typing import Literal

from pydantic import Field

from treeshot.settings.section import SettingsSection


class KbqaSettings(SettingsSection):
    """The `kbqa` source, which answers a question by tree search over a knowledge graph."""

    actions: Literal["listed", "written"] = "listed"
    """How actions are proposed. `listed` enumerates chains of relations from the graph and works with any
    scorer. `written` has the scorer generate tool calls, which adds filters, counts and multiple entities,
    and needs a scorer that can write SPARQL."""
    reward: Literal["gain", "rollout", "constant"] = "gain"
    """How a path is scored. `gain` is the increase in the question's log-probability given the path; a scorer
    without prompt log-probabilities gets `rollout` instead. `rollout` has the scorer complete the path and
    judge the result. `constant` is 0, so the action that was proposed first wins."""
    solved: int = Field(default=12, ge=0, le=100)
    """Number of similar solved questions to consult. 0 disables the lookup."""
    floor: float = 0
    """Minimum score of the best answer for it to be returned as evidence."""

    finished: int = Field(default=5, ge=1)
    """The search stops at this number of finished paths."""
    iterations: int = Field(default=50, ge=1)
    """The search stops at this number of node expansions."""
    exploration: float = Field(default=0.1, ge=0)
    """The exploration constant of UCT."""
    decay: float = Field(default=0.95, gt=0, le=1)
    """Factor applied to a reward at each level of backpropagation."""

    hops: int = Field(default=4, ge=1, le=8)
    """With `listed` actions: maximum path length."""
    beam: int = Field(default=10, ge=1, le=100)
    """With `listed` actions: number of paths extended at each hop."""
    paths: int = Field(default=8, ge=1, le=26)
    """With `listed` actions: maximum number of paths that enter the tree. Scorer calls grow with it."""
    margin: float = Field(default=0.4, ge=0)
    """With `listed` actions: how far a path's fit to the question's wording may be below the best path's for
    it to enter the tree. Scorer calls grow with it."""
    wording_weight: float = Field(default=20, ge=0)
    """With `listed` actions: reward in nats per unit of fit to the question's wording. The default was chosen
    for a 500M-parameter scorer; lower it to rely more on a larger one. With 0, paths are tried in random
    order."""

    shots: int = Field(default=3, ge=0, le=20)
    """With `written` actions: number of solved questions shown in the prompt."""
    samples: int = Field(default=5, ge=1)
    """With `written` actions: number of actions sampled at each node."""
    depth: int = Field(default=8, ge=2)
    """With `written` actions: maximum number of actions in a path."""
