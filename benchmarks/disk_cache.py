"""Cache replies and embeddings on disk, so that accuracy runs resume and share work. Not for timing runs."""

import asyncio
import hashlib
import pickle
import uuid
from dataclasses import replace
from itertools import islice

from treeshot.encoder import Encoder
from treeshot.models.contract import Model, Sample, Sampling


class CachedModel:
    """A model with a disk cache. A cache hit still reports the call's full usage."""

    def __init__(self, model: Model, name, directory):
        self.model = model
        self.name = name
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    async def sample(self, prompt, sampling: Sampling):
        if sampling.temperature:
            return await self._call_cached(self.model.sample, prompt, sampling)
        # A fixed `top_logprobs` lets the target and the scorer share one cache entry.
        reply = await self._call_cached(self.model.sample, prompt, replace(sampling, top_logprobs=20))
        return replace(
            reply, value=[_truncate_top_logprobs(sample, sampling.top_logprobs) for sample in reply.value]
        )

    async def logprob(self, prompt, text):
        return await self._call_cached(self.model.logprob, prompt, text)

    async def aclose(self):
        await self.model.aclose()

    async def _call_cached(self, call, *arguments):
        path = _get_cache_path(self.directory, self.name, *arguments)
        await asyncio.sleep(0.01)  # Otherwise concurrent calls would count as sequential rounds.
        if not path.exists():
            _write_cache_entry(path, await call(*arguments))
        return pickle.loads(path.read_bytes())


class CachedEncoder:
    def __init__(self, encoder: Encoder, directory):
        self.encoder = encoder
        self.name = encoder.name
        self.directory = directory

    def encode(self, problems):
        paths = [_get_cache_path(self.directory, self.name, problem) for problem in problems]
        for problem, path in zip(problems, paths, strict=True):
            if not path.exists():
                _write_cache_entry(path, self.encoder.encode([problem])[0])
        return [pickle.loads(path.read_bytes()) for path in paths]


def _truncate_top_logprobs(sample: Sample, count):
    tokens = (replace(token, top=dict(islice(token.top.items(), count))) for token in sample.tokens)
    return replace(sample, tokens=tuple(tokens) if count else ())


def _get_cache_path(directory, *key):
    return directory / hashlib.sha256(repr(key).encode()).hexdigest()


def _write_cache_entry(path, value):
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
    temporary_path.write_bytes(pickle.dumps(value))
    temporary_path.replace(path)
