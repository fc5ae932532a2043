"""The `vector` source: the passages nearest to a question's text or image."""

import re
from collections.abc import Sequence
from dataclasses import replace

from treeshot.evidence import Evidence, merge_evidence
from treeshot.plugins.contract import Query
from treeshot.settings.documents import DocumentSettings
from treeshot.settings.storage import EncoderSettings
from treeshot.store import passages
from treeshot.store.passages import PassageMatch
from treeshot.text import segmentation

_OVERFETCH_FACTOR = 3
"""Passages fetched for each one requested, because documents may contain duplicate text."""
_SHORT_QUESTION_CHARACTERS = 1000
"""Up to this length, a format instruction such as "Answer in one word" skews the embedding and is removed."""
_BIGRAM_CHARACTERS = 200
"""The number of trailing characters of a question whose bigrams are looked up."""
_CJK_CHARACTER = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
"""The ranges of the SQL function `treeshot.pairs`."""


async def retrieve(query: Query) -> Sequence[Evidence]:
    services = query.services
    settings = query.settings.documents
    problem = query.ask.problem
    database = services.database
    space = query.space()
    has_passages, has_images = await services.call(passages.get_modalities, database, space)
    if not has_passages:
        return []
    if len(problem.question) <= _SHORT_QUESTION_CHARACTERS:
        problem = replace(problem, question=" ".join(segmentation.strip_reply_instructions(problem.question)))
    if query.task_search and (subject := await query.task_search.predict_subject()):
        problem = replace(problem, question=f"{problem.question} {subject}")
    [embedding] = await services.encode([problem if has_images else replace(problem, images=())])
    candidate_count = _OVERFETCH_FACTOR * settings.top_k
    ef_search = query.settings.retrieval.ef_search
    bigram_text = problem.question[-_BIGRAM_CHARACTERS:] if settings.pair_weight else ""
    matches = await services.call(
        passages.find_nearest, database, space, embedding, candidate_count, ef_search, bigram_text
    )
    needs_bigrams = _needs_bigram_match(bigram_text, services.encoder.name)
    matches.sort(key=lambda match: (-_score_match(match, settings), match.key))
    query.workings["vector"] = [
        {
            "passage": match.key,
            "words": match.text_similarity,
            "picture": match.image_similarity,
            "pairs": match.bigram_overlap,
            "related": _is_related(match, settings, needs_bigrams),
        }
        for match in matches[:candidate_count]
    ]
    scores = {
        match.key: _score_match(match, settings)
        for match in matches[:candidate_count]
        if _is_related(match, settings, needs_bigrams)
    }
    evidence_by_key = await services.call(passages.load_evidence, database, scores) if scores else {}
    scored_evidence = [replace(item, score=scores[key]) for key, item in evidence_by_key.items()]
    return (await services.call(merge_evidence, scored_evidence))[: settings.top_k]


def _needs_bigram_match(question: str, encoder_name: str) -> bool:
    """Return whether `question` is mostly CJK and the encoder the default, for which all such texts are similar."""
    is_cjk = 2 * len(_CJK_CHARACTER.findall(question)) > sum(map(str.isalpha, question))
    return is_cjk and encoder_name.endswith(EncoderSettings().text)


def _is_related(match: PassageMatch, settings: DocumentSettings, needs_bigrams: bool) -> bool:
    is_text_related = match.text_similarity is not None and _score_text(match, settings) >= settings.floor
    return (is_text_related and (match.bigram_overlap > 0 or not needs_bigrams)) or _score_image(
        match, settings
    ) > 0


def _score_match(match: PassageMatch, settings: DocumentSettings) -> float:
    return _score_text(match, settings) + _score_image(match, settings)


def _score_text(match: PassageMatch, settings: DocumentSettings) -> float:
    """Return the cosine plus the weighted bigram overlap, as English encoders map most CJK to an unknown token."""
    return (match.text_similarity or 0) + settings.pair_weight * match.bigram_overlap


def _score_image(match: PassageMatch, settings: DocumentSettings) -> float:
    """Return the image cosine rescaled to 0 at `picture_floor` and 1 at identity, as all image cosines are high."""
    threshold = settings.picture_floor
    return (
        0
        if match.image_similarity is None
        else max(0, (match.image_similarity - threshold) / (1 - threshold))
    )
