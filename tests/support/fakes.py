"""Fake models for logic and load tests. Accuracy is measured only with real models."""

import asyncio
import io
import zlib

import numpy as np
import PIL.Image

from treeshot.encoder import Embedding, Vectors, get_embedding_text
from treeshot.images import normalise
from treeshot.models.contract import ModelResult, Sample, Unsupported, Usage
from treeshot.models.embedded.stream_chunks import StreamChunk
from treeshot.types import Example, Hit, Problem, Similarity


def make_image(colour="red", size=(32, 32), format="PNG"):
    buffer = io.BytesIO()
    PIL.Image.new("RGB", size, colour).save(buffer, format)
    return buffer.getvalue()


def make_example(id, colour="red", answer="red", question="What colour is this?", choices=(), reasoning=""):
    return Example(
        id, Problem(question, (normalise(make_image(colour)),), tuple(choices)), (answer,), reasoning
    )


def make_hit(example, score=0.9, support=0.0):
    return Hit(example, Similarity(score, score, 1.0, support))


def _build_vectors(rows, width):
    rows = np.array(rows, np.float32).reshape(-1, width)
    if not len(rows):
        return Vectors(np.zeros(width, np.float32), rows)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return Vectors(rows.sum(axis=0) / np.linalg.norm(rows.sum(axis=0)), rows)


class ColourEncoder:
    """Embeds images by colour and texts by their words."""

    def __init__(self, name="colours"):
        self.name = name

    def encode(self, problems):
        return [Embedding(self._encode_images(problem), self._encode_text(problem)) for problem in problems]

    def _encode_images(self, problem):
        cells = [
            np.asarray(image.open_pixels().resize((2, 2)), np.float32).reshape(4, 3) - 127.5
            for image in problem.images
        ]
        return _build_vectors([[*cell, 20] for block in cells for cell in block], 4)

    def _encode_text(self, problem):
        seeds = [zlib.crc32(word.encode()) for word in get_embedding_text(problem).lower().split()[:32]]
        return _build_vectors([np.random.default_rng(seed).normal(size=32) for seed in seeds], 32)


class ScriptedModel:
    """`reply(prompt, sampling)` returns a text or a Sample; `likelihood(prompt, text)` a log-probability."""

    name = "scripted"

    def __init__(self, reply, likelihood=None, delay=0):
        self.reply = reply
        self.likelihood = likelihood
        self.delay = delay
        self.calls = []

    async def sample(self, prompt, sampling):
        self.calls.append((prompt, sampling))
        await asyncio.sleep(self.delay)
        replies = [self.reply(prompt, sampling) for _ in range(sampling.n)]
        samples = [Sample(reply) if isinstance(reply, str) else reply for reply in replies]
        return ModelResult(
            samples, Usage(1, _count_tokens(prompt), sum(len(sample.text.split()) for sample in samples))
        )

    async def stream(self, prompt, sampling):
        result = await self.sample(prompt, sampling)
        for index, sample in enumerate(result.value):
            yield StreamChunk(
                index, sample.text, None, "length" if sample.truncated else "stop", result.usage
            )

    async def logprob(self, prompt, text):
        if self.likelihood is None:
            raise Unsupported("scripted offers no prompt log-probabilities")
        self.calls.append((prompt, text))
        await asyncio.sleep(self.delay)
        return ModelResult(
            [self.likelihood(prompt, text)], Usage(1, _count_tokens(prompt) + len(text.split()))
        )

    async def aclose(self):
        pass


def _count_tokens(prompt):
    return sum(len(turn.text.split()) + 64 * len(turn.images) for turn in prompt)
