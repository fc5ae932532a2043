"""The limits of a target, as inferred from its responses to one client's requests of one kind."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from treeshot.evidence import Evidence
from treeshot.types import Hit

PROBE_INTERVAL_SECONDS = 30
"""How often a request ignores the learned limits, so that limits that are wrong or outdated are cleared."""

PromptSize = tuple[int, int, int]


def measure_prompt(hits: Sequence[Hit], evidence: Sequence[Evidence], client_image_count: int) -> PromptSize:
    """Return `(image_count, shot_count, text_size)`, which every reduction of a prompt lowers.

    `text_size` is the bit length of the evidence's character count, or 0 if `evidence` has images.
    """
    evidence_image_count = sum(len(item.images) for item in evidence)
    shot_image_count = sum(len(hit.example.problem.images) for hit in hits)
    text_size = 0 if evidence_image_count else sum(len(item.text) for item in evidence).bit_length()
    return client_image_count + evidence_image_count + shot_image_count, len(hits), text_size


@dataclass(slots=True)
class LearnedLimits:
    largest_accepted: PromptSize = (0, 0, 0)
    smallest_rejected: PromptSize = (0, 0, 0)
    rejection_count: int = 0
    """A single rejection sets no limit, because an unusual request may have caused it."""
    failure_count: int = 0
    """Consecutive requests that failed even without additions."""
    last_probe_at: float = field(default_factory=time.monotonic)

    @property
    def target_is_down(self) -> bool:
        return self.failure_count >= 2

    def allows_size(self, size: PromptSize) -> bool:
        return self.rejection_count < 2 or size < self.smallest_rejected or size <= self.largest_accepted

    def claim_probe(self) -> bool:
        """Return True, at most once in `PROBE_INTERVAL_SECONDS`, if this request is to ignore the limits."""
        if time.monotonic() - self.last_probe_at < PROBE_INTERVAL_SECONDS:
            return False
        self.last_probe_at = time.monotonic()
        return True

    def record_acceptance(self, size: PromptSize) -> None:
        self.largest_accepted = max(self.largest_accepted, size)
        if size >= self.smallest_rejected:
            self.rejection_count = 0

    def record_rejection(self, size: PromptSize) -> None:
        if size > self.largest_accepted:  # otherwise the client's own content was the cause
            self.smallest_rejected = min(self.smallest_rejected, size) if self.rejection_count else size
            self.rejection_count += 1
