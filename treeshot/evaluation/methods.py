"""Map a method name to pipeline options. Sources and a reranker may be joined with `+`."""

from dataclasses import dataclass

from treeshot.errors import BadInput
from treeshot.plugins import registry
from treeshot.settings.defaults import EXAMPLES_SOURCE, NO_RERANKER
from treeshot.settings.selection import ShotFormat

_STANDALONE_METHODS = ("zero-shot", "random", "vote")
_KBQA_REWARDS = {"kbqa-classic": "rollout", "kbqa-constant": "constant"}


@dataclass(frozen=True, slots=True)
class EvaluationMethod:
    name: str
    shots: int
    shot_format: ShotFormat

    @property
    def rerank(self) -> str:
        return next(
            (part for part in self._parts if part in registry.get_entry_points("reranker")), NO_RERANKER
        )

    @property
    def sources(self) -> tuple[str, ...]:
        """The source names. A reranker implies `examples`, unless it also judges evidence."""
        parts = ("kbqa" if part in _KBQA_REWARDS else part for part in self._parts)
        parts = (part for part in parts if not registry.get_evidence_judge(part))
        names = (part if part in registry.get_entry_points("source") else EXAMPLES_SOURCE for part in parts)
        return tuple(dict.fromkeys(names)) or (EXAMPLES_SOURCE,)

    @property
    def kbqa_reward(self) -> str | None:
        return next((_KBQA_REWARDS[part] for part in self._parts if part in _KBQA_REWARDS), None)

    @property
    def _parts(self) -> list[str]:
        return self.name.split("+")


def validate_method_name(name: str) -> None:
    rerankers = ["top-k", *registry.get_entry_points("reranker")]
    parts = name.split("+")
    valid_names = [*_STANDALONE_METHODS, *rerankers, *registry.get_entry_points("source"), *_KBQA_REWARDS]
    for part in parts:
        if part not in valid_names:
            raise BadInput(f"unknown method {part!r}; choose from {', '.join(valid_names)}")
    exclusive_groups = rerankers, ["kbqa", *_KBQA_REWARDS]
    if parts[1:] and (
        set(parts) & set(_STANDALONE_METHODS)
        or any(len(set(parts) & set(group)) > 1 for group in exclusive_groups)
    ):
        raise BadInput(f"{name!r} cannot be one method: join different sources and at most one reranker")
