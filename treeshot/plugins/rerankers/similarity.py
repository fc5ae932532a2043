"""The `off` reranker: returns the nearest examples without calling a model."""

from collections.abc import Sequence

from treeshot.plugins.contract import Query
from treeshot.types import Hit


async def rerank(query: Query, hits: Sequence[Hit], k: int) -> Sequence[Hit]:
    return [hit for hit in hits if hit.visible_fields != ()][:k]
