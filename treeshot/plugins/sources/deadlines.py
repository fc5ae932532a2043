"""Divide a query's remaining time between the stages of a source."""

import asyncio

from treeshot.plugins.contract import Query


def compute_stage_deadline(query: Query, fraction: float) -> float:
    """Return the event loop time at which `fraction` of the time until `query.deadline` has elapsed."""
    now = asyncio.get_running_loop().time()
    return now + fraction * (query.deadline - now)
