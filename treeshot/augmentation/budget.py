"""Reduce a selection to what its target accepts."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from treeshot.augmentation.learned_limits import LearnedLimits, measure_prompt
from treeshot.augmentation.question_location import QuestionLocation
from treeshot.evidence import Evidence, render_evidence
from treeshot.models.remote.client import is_url
from treeshot.models.roles import EMBEDDED
from treeshot.pipeline import Fallback, Selection
from treeshot.pipeline.selection import remove_images
from treeshot.prompts import few_shot
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.settings import Settings
from treeshot.settings.serving import BudgetSettings
from treeshot.types import Hit, Turn

# Both overestimate the token count for common models.
_BYTES_PER_TOKEN = 3
_PIXELS_PER_TOKEN = 750
_LOW_DETAIL_PIXELS = 512 * 512
"""The size to which a target reduces an image whose `detail` is "low"."""


def get_budget(model: str, settings: Settings) -> BudgetSettings:
    """Match `model`, or the target's own name if it is a provider's model, which ignores the client's."""
    target = settings.target
    name = model if target is None or target == EMBEDDED or is_url(target) else target
    return next(
        (budget for pattern, budget in settings.budgets.items() if fnmatchcase(name, pattern)),
        BudgetSettings(),
    )


def classify_request_size(question: QuestionLocation, ask: ParsedQuestion) -> int:
    """Return 0 for a request of under 1,024 tokens, and one more for each doubling. `max_tokens` counts.

    A request that nearly fills the context window says nothing about what a shorter one can take.
    """
    pixels = sum(image.size[0] * image.size[1] for image in ask.problem.images)
    tokens = question.character_count // _BYTES_PER_TOKEN + pixels // _PIXELS_PER_TOKEN
    return ((tokens + (question.reply_tokens or 0)) // 1024).bit_length()


def estimate_tokens(turns: Sequence[Turn], image_detail: str = "") -> int:
    """Return an estimate of the prompt tokens of the text and images in `turns`."""
    max_pixels = _LOW_DETAIL_PIXELS if image_detail == "low" else math.inf
    pixels = sum(min(math.prod(image.size), max_pixels) for turn in turns for image in turn.images)
    text_bytes = sum(len(turn.text.encode()) for turn in turns)
    return math.ceil(text_bytes / _BYTES_PER_TOKEN + pixels / _PIXELS_PER_TOKEN)


def apply_budget(
    selection: Selection,
    ask: ParsedQuestion,
    budget: BudgetSettings,
    limits: LearnedLimits,
    client_image_count: int,
) -> tuple[Selection, list[Fallback]]:
    """Return what fits, and a fallback for each reduction. Evidence has priority on half of the budget."""
    all_hits = list(selection.hits)
    all_evidence = list(selection.evidence)
    image_capacity = max(budget.images - client_image_count, 0)
    full_budget = budget.model_copy(update={"images": image_capacity})
    half_budget = BudgetSettings(
        images=image_capacity // 2, pixels=budget.pixels // 2, tokens=budget.tokens // 2
    )

    def fits_budget(limit: BudgetSettings, hits: Sequence[Hit], evidence: Sequence[Evidence]) -> bool:
        turns = few_shot.render_shots(hits, ask, selection.shot_format)
        added = [*turns, render_evidence(evidence)] if evidence else turns
        size = measure_prompt(hits, evidence, client_image_count)
        return _is_within_budget(added, limit) and limits.allows_size(size)

    reserved = _pack_evidence(all_evidence, partial(fits_budget, half_budget, ())) if all_hits else []
    reductions = _iterate_reductions(all_hits)
    hits, note = next((step for step in reductions if fits_budget(full_budget, step[0], reserved)), ([], ""))
    evidence = _pack_evidence(all_evidence, partial(fits_budget, full_budget, hits))
    causes = []
    if hits != all_hits:
        causes.append(f"{len(hits)} of {len(all_hits)} shots fit{note}" if hits else "no shot fits")
    if evidence != all_evidence:
        text_only_count = sum(item not in all_evidence for item in evidence)
        note = f", {text_only_count} without their images" if text_only_count else ""
        causes.append(f"{len(evidence)} of {len(all_evidence)} evidence items fit{note}")
    return selection.with_content(hits, evidence), [Fallback("budget", cause, False) for cause in causes]


def _pack_evidence(evidence: list[Evidence], fits: Callable[[Sequence[Evidence]], bool]) -> list[Evidence]:
    """From best to worst, keep each item if it fits, or else its text if that fits."""
    if not evidence or fits(evidence):
        return evidence
    packed: list[Evidence] = []
    for item in evidence:
        if fits([*packed, item]):
            packed.append(item)
        elif item.images and item.text.strip() and fits([*packed, text_only := replace(item, images=())]):
            packed.append(text_only)
    return packed


def _iterate_reductions(all_hits: Sequence[Hit]) -> Iterator[tuple[list[Hit], str]]:
    """Drop the least similar shot repeatedly, first with the shots' images and then without."""
    for hits, note in (list(all_hits), ""), (list(map(remove_images, all_hits)), ", without their images"):
        while hits:
            yield list(hits), note
            hits.remove(min(reversed(hits), key=lambda hit: hit.similarity.score))


def _is_within_budget(turns: Sequence[Turn], budget: BudgetSettings) -> bool:
    images = [image for turn in turns for image in turn.images]
    pixels = sum(image.size[0] * image.size[1] for image in images)
    return (
        len(images) <= budget.images and pixels <= budget.pixels and estimate_tokens(turns) <= budget.tokens
    )
