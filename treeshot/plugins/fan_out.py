"""Run sources concurrently, omitting those that fail or time out."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from treeshot.concurrency import gather_or_cancel
from treeshot.plugins.contract import Query

_MARGIN_FRACTION = 0.1
_MARGIN_SECONDS = 1.0


async def gather_until_deadline[T](
    query: Query, calls: Mapping[str, Callable[[Query], Awaitable[T]]]
) -> dict[str, T]:
    """Return the results of the `calls` that finish by `query.deadline`, in the order of `calls`.

    Each call runs as a stage named by its key. It receives a slightly earlier deadline, which leaves it time
    to return a partial result.
    """
    remaining_seconds = max(query.deadline - asyncio.get_running_loop().time(), 0)
    soft_deadline = query.deadline - min(_MARGIN_FRACTION * remaining_seconds, _MARGIN_SECONDS)
    results: dict[str, T] = {}

    async def run_call(name: str) -> None:
        with query.stage(name):
            async with asyncio.timeout_at(query.deadline):
                results[name] = await calls[name](replace(query, deadline=soft_deadline))

    await gather_or_cancel(map(run_call, calls))
    return {name: results[name] for name in calls if name in results}
