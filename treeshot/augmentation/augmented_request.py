"""A selection rendered into a request, and the retry when the target rejects it."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from treeshot.augmentation.additions import Addition, insert_additions, merge_shot_turns
from treeshot.augmentation.api_formats import SERIALIZERS
from treeshot.augmentation.budget import apply_budget, estimate_tokens
from treeshot.augmentation.content_parts import InlineImage, inline_links, list_messages
from treeshot.augmentation.learned_limits import LearnedLimits, PromptSize, measure_prompt
from treeshot.augmentation.question_location import QuestionLocation
from treeshot.evidence import render_evidence
from treeshot.models.remote.client import REJECTION_STATUSES
from treeshot.pipeline import Fallback, Selection, Trace
from treeshot.pipeline.selection import remove_images
from treeshot.prompts import few_shot
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.settings.serving import BudgetSettings
from treeshot.types import Turn

_EMPTY_SELECTION = Selection()
_TARGET_DOWN = Fallback("target", "it also failed recent requests without additions, sent the original")


@dataclass(frozen=True, slots=True)
class TargetAttempt[R]:
    """The result of one call to the target."""

    response: R
    status: int = 200
    rejection: str = ""
    """A description of the error, if a smaller prompt might avoid it."""


@dataclass(slots=True)
class Augmentation:
    trace: Trace = field(default_factory=Trace)
    selection: Selection = _EMPTY_SELECTION
    """Its hits and evidence are those that are sent."""
    parsed_question: ParsedQuestion | None = None
    question: QuestionLocation | None = None
    """None if the request failed, or was not eligible, before selection."""
    inline_images: dict[str, InlineImage] = field(default_factory=dict)
    """By link, the images that `build_messages` inlines."""
    additions: Sequence[Addition] = ()
    """The hits and evidence of `selection` in the request's format."""
    added_tokens: int = 0
    """An estimate of the prompt tokens in `additions`."""
    _limits: LearnedLimits | None = None
    _after_probe: tuple[Selection, list[Fallback]] | None = None
    """What to send if the current prompt, which ignores the learned limits, is rejected."""
    _rejected_size: PromptSize | None = None
    _original_failed: bool = False

    @property
    def has_additions(self) -> bool:
        return not self.selection.is_empty

    def apply_limits(self, budget: BudgetSettings, limits: LearnedLimits) -> None:
        """Reduce `selection` to `budget` and `limits`, and render it."""
        assert self.parsed_question and self.question
        self._limits = limits
        selection = self.selection
        if limits.target_is_down:
            reduced = selection.with_content((), ()), [_TARGET_DOWN]
        else:
            reduced = apply_budget(selection, self.parsed_question, budget, limits, self.question.image_count)
        if reduced[1]:
            probe = apply_budget(
                selection, self.parsed_question, budget, LearnedLimits(), self.question.image_count
            )
            if probe != reduced and limits.claim_probe():
                self._after_probe = reduced
                reduced = probe
        self._set_selection(*reduced)

    def remove_additions(self) -> None:
        self.selection = self.selection.with_content((), ())
        self.additions = ()
        self.added_tokens = 0

    def build_messages(
        self, client_messages: Sequence[Any], additions: Sequence[Addition] | None = None
    ) -> list[Any]:
        """Return `client_messages` with the shots and evidence, or with `additions` in their place."""
        messages = list_messages(client_messages)
        if self.question and self.has_additions:
            serializer = SERIALIZERS[self.question.api_format]
            messages = insert_additions(messages, additions or self.additions, serializer)
        return inline_links(messages, self.inline_images) if self.inline_images else messages

    async def send_with_retries[R](self, call_target: Callable[[], Awaitable[TargetAttempt[R]]]) -> R:
        """Call the target until it does not reject the additions: with all, without images, then with none.

        `call_target` sends the request as it currently stands. It releases a rejected response if
        `has_additions` is true, because that response is discarded.
        """
        while True:
            started_at = time.perf_counter()
            attempt = await call_target()
            is_retried = bool(attempt.rejection) and self.has_additions
            self.trace.seconds["refused" if is_retried else "target"] = time.perf_counter() - started_at
            if not is_retried:
                self._update_limits(attempt)
                return attempt.response
            self._reduce_after_rejection(attempt.rejection)

    def _reduce_after_rejection(self, rejection: str) -> None:
        if self._after_probe:
            self.trace.fallbacks = [
                fallback for fallback in self.trace.fallbacks if fallback.stage != "budget"
            ]
            self._set_selection(*self._after_probe)
            self._after_probe = None
            return
        selection = self.selection
        self._rejected_size = self._measure_prompt()
        has_images = any(example.problem.images for example in selection.examples) or any(
            item.images for item in selection.evidence
        )
        texts = [replace(item, images=()) for item in selection.evidence if item.text.strip()]
        cause = (
            f"rejected the prompt with {'evidence' if selection.evidence else 'shots'} ({rejection}), sent"
        )
        if has_images and texts:  # a model that is asked a text-only question often accepts no images
            hits = [remove_images(hit) for hit in selection.hits]
            self._set_selection(
                selection.with_content(hits, texts), [Fallback("target", f"{cause} it without images")]
            )
        else:
            self._set_selection(selection.with_content((), ()), [Fallback("target", f"{cause} the original")])

    def _update_limits(self, attempt: TargetAttempt[Any]) -> None:
        if (limits := self._limits) is None:
            return
        if attempt.status == 200 and not attempt.rejection:
            limits.failure_count = 0
            if self.has_additions:
                limits.record_acceptance(self._measure_prompt())
            if self._rejected_size:
                limits.record_rejection(self._rejected_size)
        elif not self.has_additions:
            # The additions were not the cause, so a later success of this request must not lower the limits.
            self._rejected_size = None
            if (
                attempt.status >= 400
                and attempt.status not in REJECTION_STATUSES
                and not self._original_failed
            ):
                self._original_failed = True  # a gateway's router may send one request several times
                limits.failure_count += 1

    def _set_selection(self, selection: Selection, fallbacks: list[Fallback]) -> None:
        assert self.parsed_question and self.question
        self.selection = selection
        self.trace.fallbacks += fallbacks
        question = self.question
        turns = few_shot.render_shots(selection.hits, self.parsed_question, selection.shot_format)
        if turns and question.shot_point.part_index is not None:
            turns = (merge_shot_turns(turns),)
        located_turns = [(question.shot_point, turn) for turn in turns]
        if selection.evidence:
            parts = render_evidence(selection.evidence).parts
            if question.last_turn.precedes_evidence:
                parts += (self.parsed_question.turn.text,)
            located_turns.append((question.last_turn.evidence_point, Turn("user", parts)))
        serializer = SERIALIZERS[question.api_format]
        self.additions = [
            Addition(
                point, turn.role, serializer.serialize_content(turn, question.image_detail), turn.tool_name
            )
            for point, turn in located_turns
        ]
        self.added_tokens = estimate_tokens([turn for _, turn in located_turns], question.image_detail)

    def _measure_prompt(self) -> PromptSize:
        assert self.question
        return measure_prompt(self.selection.hits, self.selection.evidence, self.question.image_count)
