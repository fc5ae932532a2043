import asyncio
import time

import numpy as np
import pytest

from tests.support.fakes import make_image
from tests.support.harness import wait_until
from tests.support.images import create_images
from treeshot.cli.demo import tags
from treeshot.encoder import TransformerEncoder, Vectors
from treeshot.images import normalise
from treeshot.settings.storage import EncoderSettings
from treeshot.types import Problem


@pytest.mark.model
def test_encoder_different_batches_return_equal_embeddings():
    encoder = TransformerEncoder(EncoderSettings())
    small_problem = tags.generate_tags(0, 1, 0)[0][0].problem
    large_problem = Problem("", (normalise(make_image("blue", (900, 500))),))
    batch_embeddings = encoder.encode([small_problem, large_problem, Problem("Only words")])
    encoder.clear_cache()
    [single_embedding] = encoder.encode([small_problem])
    assert batch_embeddings[0].image.tokens == pytest.approx(single_embedding.image.tokens, abs=1e-3)
    assert batch_embeddings[0].text.tokens == pytest.approx(single_embedding.text.tokens, abs=1e-3)
    assert len({len(embedding.get_pooled_vector()) for embedding in batch_embeddings}) == 1


async def test_encoder_bulk_call_in_another_thread_query_runs_after_one_batch():
    bulk = create_images(20)
    query = create_images(1, shade=255)
    encoder = TransformerEncoder(EncoderSettings())
    batches = []

    class RecordingTower:
        def get_dimension(self):
            return 1

        def get_batch_size(self, contended):
            return 1 if contended else 16

        def __call__(self, images):
            batches.append(tuple(images))
            while len(batches) == 1 and not encoder._contended_until:
                time.sleep(0.01)
            return [Vectors(np.ones(1, np.float32), np.ones((1, 1), np.float32)) for _ in images]

    encoder._image_tower = encoder._text_tower = RecordingTower()
    bulk_call = asyncio.create_task(asyncio.to_thread(encoder.encode, [Problem("", bulk)]))
    await wait_until(lambda: batches)
    await asyncio.to_thread(encoder.encode, [Problem("", query)])
    await bulk_call
    assert batches == [bulk[:16], query, *((image,) for image in bulk[16:])]
