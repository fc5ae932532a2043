"""Run a model over stored items concurrently, and separate item errors from model failures."""

from collections.abc import Awaitable, Callable, Sequence

from treeshot.concurrency import gather_or_cancel
from treeshot.errors import TreeshotError
from treeshot.kb_builder.progress import ProgressCallback
from treeshot.models.contract import ModelError, ModelUnavailable

MAX_INITIAL_REJECTIONS = 20
"""This many rejections before any success indicate a model failure, such as a wrong API key."""


async def process_concurrently(
    keys: Sequence[int],
    process_item: Callable[[int], Awaitable[None]],
    concurrency: int,
    advance: ProgressCallback,
) -> dict[int, str]:
    """Call `process_item` for each of `keys`, and return the model's rejection messages by key.

    Raise TreeshotError if the model is unavailable, or rejects MAX_INITIAL_REJECTIONS items before any
    succeeds.
    """
    rejections: dict[int, str] = {}
    pending_keys = iter(keys)
    completed_count = 0

    async def run_worker() -> None:
        nonlocal completed_count
        for key in pending_keys:
            try:
                await process_item(key)
                completed_count += 1
            except ModelError as error:
                rejections[key] = error.detail
                if isinstance(error, ModelUnavailable) or (
                    len(rejections) >= MAX_INITIAL_REJECTIONS and not completed_count
                ):
                    raise TreeshotError(
                        f"{error.detail}. Finished work is saved; run the command again to resume"
                    ) from None
            advance(completed_count + len(rejections), len(keys))

    await gather_or_cancel(run_worker() for _ in range(min(concurrency, len(keys))))
    return rejections
