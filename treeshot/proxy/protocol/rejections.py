"""Decide whether treeshot's additions may have caused a target's error."""

import re

from treeshot.models.remote.client import REJECTION_STATUSES
from treeshot.proxy.protocol.upstream import UpstreamResponse

# OpenAI reports a single request that exceeds the account's token limit as 429.
_TOO_LARGE = re.compile(rb"too (?:large|long)", re.IGNORECASE)
_ERROR_EVENT = re.compile(
    rb'\s*(?:error:|event: ?error|data: ?\{\s*(?:"error"\s*:\s*[{"]|"(?:object|type)"\s*:\s*"error"))'
)


def is_prompt_rejection(status: int, message: bytes, *, has_retry_after: bool = False) -> bool:
    """Return whether a smaller prompt might succeed.

    Servers report an oversized prompt with almost any status, so only errors that are known to have another
    cause are excluded: bad credentials, rate limits, and a `Retry-After` header.
    """
    if status in REJECTION_STATUSES:
        return True
    if status < 400 or status == 401 or has_retry_after:
        return False
    return status != 429 or bool(_TOO_LARGE.search(message))


async def detect_rejection(response: UpstreamResponse) -> str:
    """Describe the rejection, or return "" if there is none. May read the first chunk into `response.body`."""
    if response.status in (200, 429) and response.remaining_chunks is not None:
        response.body += await anext(response.remaining_chunks, b"")
    if response.status == 200:
        # Some servers start a stream before they validate the prompt.
        return "error event" if _ERROR_EVENT.match(response.body) else ""
    has_retry_after = any(name in (b"retry-after", b"retry-after-ms") for name, _ in response.headers)
    is_rejected = is_prompt_rejection(response.status, response.body, has_retry_after=has_retry_after)
    return f"status {response.status}" if is_rejected else ""
