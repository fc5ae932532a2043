"""Generate image descriptions with the scorer, so that text queries can retrieve the images."""

import asyncio
from dataclasses import dataclass, field

from treeshot.kb_builder.documents.image_collector import SCANNED
from treeshot.kb_builder.documents.splitting import split_text
from treeshot.kb_builder.progress import ProgressCallback, ignore_progress
from treeshot.kb_builder.worker_pool import process_concurrently
from treeshot.models.contract import Model, ModelError, Sampling
from treeshot.settings.documents import DocumentSettings
from treeshot.store import documents
from treeshot.store.database import Database
from treeshot.store.documents import Passage
from treeshot.text.segmentation import split_verbatim
from treeshot.types import Turn

_TRANSCRIPTION_PROMPT = "Write out all the text on this page. If it has none, describe it."
_DESCRIPTION_PROMPT = "Describe the picture in two sentences: what it shows, and any words or numbers in it."
_CONTEXT_TEMPLATE = 'The picture is from a document. The text around it reads:\n"""\n{}\n"""\n'


@dataclass(slots=True)
class CaptioningResult:
    image_count: int = 0
    errors: dict[int, str] = field(default_factory=dict)
    """Error messages by passage key. The next run retries them; until then, caption and image are searchable."""


async def describe_images(
    database: Database,
    model: Model,
    collection: str,
    settings: DocumentSettings,
    advance: ProgressCallback = ignore_progress,
    concurrency: int = 4,
) -> CaptioningResult:
    """Describe the pending images of `collection`, committing each separately. Raise if `model` is unavailable."""
    keys = await asyncio.to_thread(documents.list_undescribed_keys, database, collection)
    result = CaptioningResult()

    async def process_image(key: int) -> None:
        if passage := await asyncio.to_thread(documents.get_image_passage, database, key):
            texts = split_text(
                await _generate_description(model, passage, settings), settings.passage_bytes
            ) or [""]
            is_saved = await asyncio.to_thread(documents.save_description, database, key, texts, model.name)
            result.image_count += is_saved

    result.errors = await process_concurrently(keys, process_image, concurrency, advance)
    return result


async def _generate_description(model: Model, passage: Passage, settings: DocumentSettings) -> str:
    """Return the caption of `passage`, followed by the description or transcription that `model` generates."""
    if not passage.image:
        raise ModelError("its bytes are not an image")
    if passage.surroundings == SCANNED:
        instruction = _TRANSCRIPTION_PROMPT
        max_tokens = settings.transcription_tokens
    else:
        context = f"{passage.heading}\n{passage.surroundings}".strip().replace('"""', '"')
        instruction = (_CONTEXT_TEMPLATE.format(context) if context else "") + _DESCRIPTION_PROMPT
        max_tokens = settings.description_tokens
    [sample] = (await model.sample((Turn("user", (passage.image, instruction)),), Sampling(max_tokens))).value
    sentences = split_verbatim(sample.text.strip())
    if sample.truncated and len(sentences) > 1:
        sentences.pop()
    # Remove duplicate sentences, which small models tend to generate.
    return f"{passage.text}\n{''.join(dict.fromkeys(sentences))}".strip()
