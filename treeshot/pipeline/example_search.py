"""Search a collection's examples on behalf of one request."""

from collections.abc import Collection, Sequence
from functools import partial

from treeshot.encoder import Embedding
from treeshot.pipeline.options import ResolvedOptions
from treeshot.pipeline.sentence_encoder import SentenceEncoder
from treeshot.plugins.services import Services
from treeshot.ranking import subjects
from treeshot.ranking.calibration import Calibration
from treeshot.ranking.task_match import TaskMatch, asks_for_knowledge, group_by_task, match_task
from treeshot.settings import Settings
from treeshot.store.retrieval import ExampleIndex, Neighbourhood
from treeshot.types import Hit, Problem


class ExampleSearch:
    def __init__(
        self,
        problem: Problem,
        options: ResolvedOptions,
        calibration: Calibration,
        settings: Settings,
        services: Services,
        index: ExampleIndex,
        encode_sentences: SentenceEncoder,
    ) -> None:
        self._problem = problem
        self._options = options
        self._calibration = calibration
        self._settings = settings
        self._services = services
        self._index = index
        self._encode_sentences = encode_sentences

    async def find_neighbours(self, problem: Problem | None = None) -> Sequence[Hit]:
        if problem and not self._options.state.spaces:
            return []
        return (await self._search(await self._encode(problem or self._problem))).hits

    async def find_task_neighbours(self) -> TaskMatch:
        embedding = await self._encode(self._problem)
        neighbourhood = await self._search(embedding)
        if not self._problem.images:  # the text is then the input, and not a statement of the task
            return TaskMatch(neighbourhood.hits)
        match = await match_task(self._problem, neighbourhood.shortlist, self._encode_sentences)
        if not match.hits:
            return match
        return TaskMatch(await self._restrict_neighbourhood(embedding, neighbourhood, match.hits))

    async def predict_subject(self) -> str:
        problem = self._problem
        if not (self._options.uses_examples and problem.images):
            return ""
        embedding = await self._encode(problem)
        neighbourhood = await self._search(embedding)
        similar_hits = [
            hit
            for hit in neighbourhood.shortlist
            if hit.example.problem.images and hit.similarity.image >= self._calibration.image_floor
        ]
        label_groups = list(filter(subjects.has_labels, group_by_task(similar_hits)))
        if (
            not label_groups
            or (await match_task(problem, neighbourhood.shortlist, self._encode_sentences)).hits
            or not await asks_for_knowledge(problem.question, self._encode_sentences)
            or not await subjects.refers_to_image(
                problem.question, [label_groups[0][0].example], self._encode_sentences
            )
        ):
            return ""
        voters = max(label_groups, key=len)
        return subjects.predict_label(await self._restrict_neighbourhood(embedding, neighbourhood, voters))

    async def _restrict_neighbourhood(
        self, embedding: Embedding, neighbourhood: Neighbourhood, voters: Sequence[Hit]
    ) -> Sequence[Hit]:
        if len(voters) == len(neighbourhood.shortlist):
            return neighbourhood.hits
        return (await self._search(embedding, {hit.serial for hit in voters})).hits

    async def _encode(self, problem: Problem) -> Embedding:
        self._index.get_space(self._options.state)  # fail before the encoder runs
        [embedding] = await self._services.encode([problem])
        return embedding

    async def _search(
        self, embedding: Embedding, allowed_keys: Collection[int] | None = None
    ) -> Neighbourhood:
        held_out = self._options.requested.held_out
        search = partial(
            self._index.find_neighbourhood,
            self._index.get_space(self._options.state),
            embedding,
            self._settings.retrieval,
            held_out.ids if held_out else (),
            held_out.query if held_out else None,
            allowed_keys,
        )
        return await self._services.call(search)
