"""The `examples` source: the nearest solved examples of the query's task that pass the relevance threshold."""

from collections.abc import Sequence

from treeshot.plugins.contract import NoExamplesError, Query
from treeshot.ranking.field_vote import restrict_fields
from treeshot.types import Hit


async def retrieve(query: Query) -> Sequence[Hit]:
    problem = query.ask.problem
    if query.settings.floor and query.task_search:
        match = await query.task_search.find_task_neighbours()
        if match.mismatch:
            raise NoExamplesError(f"no examples of this task ({match.mismatch})")
        hits: Sequence[Hit] = [hit for hit in match.hits if query.calibration.is_related(problem, hit)]
    else:
        hits = await query.neighbours()
    restricted_hits = restrict_fields(query.calibration.fields, problem, hits)
    if hits and not restricted_hits:
        raise NoExamplesError("no field can be predicted")
    return restricted_hits
