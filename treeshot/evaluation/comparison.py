"""Run queries through the augmenter and the target, one method at a time."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import treeshot
from treeshot.augmentation.augmented_request import Augmentation, TargetAttempt
from treeshot.augmentation.augmenter import Augmenter
from treeshot.augmentation.content_parts import filter_images
from treeshot.augmentation.question_location import find_question
from treeshot.concurrency import gather_or_cancel
from treeshot.errors import TreeshotError
from treeshot.evaluation import queries
from treeshot.evaluation.grading import score_fields, score_response
from treeshot.evaluation.methods import EvaluationMethod, validate_method_name
from treeshot.evaluation.outcome import Journal, Outcome
from treeshot.evaluation.queries import QuerySet
from treeshot.evaluation.requests import JsonObject, QueryRequest, RequestBuilder
from treeshot.evaluation.target_client import TargetClient, TargetReply
from treeshot.evaluation.vote import vote_on_candidates
from treeshot.evidence import list_references
from treeshot.images import Image
from treeshot.models.contract import ModelError, ModelUnavailable
from treeshot.pipeline import HeldOut, RequestOptions, Selection
from treeshot.pipeline.options import resolve_options
from treeshot.prompts import question_parser
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.settings.defaults import DEFAULT_SHOTS, EXAMPLES_SOURCE
from treeshot.settings.selection import SelectionSettings
from treeshot.settings.sources import SourceSettings
from treeshot.types import Example, Hit, Problem, Similarity, Turn

_MODEL_SETTING_NAMES = (
    "target",
    "target_model",
    "scorer",
    "scorer_model",
    "surrogate",
    "surrogate_model",
    "embedded_model",
)


class Comparison:
    def __init__(
        self,
        runtime: Runtime,
        queries: QuerySet,
        journal: Journal,
        instruction: str = "",
        template: JsonObject | None = None,
    ) -> None:
        """`template` is a chat request body for all queries; see `RequestBuilder`."""
        self._runtime = runtime
        self._queries = queries
        self._journal = journal
        self._settings = runtime.settings
        self._request_builder = RequestBuilder(template, instruction, self._settings.target_model)
        self._request_builder.validate_problems([query.problem for query in queries.examples])
        self._collection_state = runtime.index.get_state(self._settings.collection)

    def resolve_method(self, name: str) -> EvaluationMethod:
        """Return method `name` with the proxy's K and shot format. Raise TreeshotError if it cannot run."""
        validate_method_name(name)
        options = resolve_options(RequestOptions(), self._settings, self._collection_state)
        method = EvaluationMethod(
            name, 0 if name == "zero-shot" else options.shots or DEFAULT_SHOTS, options.shot_format
        )
        if method.shots and EXAMPLES_SOURCE in method.sources:
            self._runtime.index.get_space(self._collection_state)
        return method

    async def run(
        self,
        method: EvaluationMethod,
        report_progress: Callable[[int, int | None], None],
        limit: int | None = None,
        concurrency: int = 1,
    ) -> list[Outcome]:
        """Return the outcomes of the first `limit` queries. New queries start with cold caches.

        An outcome in the journal is reused unless it has a retryable fallback. If `concurrency` exceeds 1, no
        timings are recorded, because each would include the work of other queries.
        """
        rows = self._queries.examples[:limit]
        keys = [self._compute_key(method, index) for index in range(len(rows))]
        outcomes = {
            key: outcome
            for key in keys
            if (outcome := self._journal.get_outcome(key)) and not outcome.retryable_fallbacks
        }
        pending_indices = {key: index for index, key in enumerate(keys) if key not in outcomes}
        total = len(outcomes) + len(pending_indices)
        report_progress(len(outcomes), total)
        if pending_indices:
            await self._prepare_run(
                method, any(rows[index].problem.images for index in pending_indices.values())
            )

        runtime = self._runtime.with_settings(self._build_settings(method))
        augmenter = Augmenter(runtime)

        async def run_worker(queue: Iterator[tuple[str, int]]) -> None:
            for key, index in queue:
                outcome = await self._evaluate_query(augmenter, client, key, method, index)
                outcomes[key] = self._journal.append_outcome(
                    outcome if concurrency == 1 else outcome.without_timings()
                )
                report_progress(len(outcomes), total)

        async with aclosing(runtime.pipeline), TargetClient(runtime, augmenter.image_loader) as client:
            await gather_or_cancel(map(run_worker, [iter(pending_indices.items())] * concurrency))
        return [outcomes[key] for key in keys]

    async def _prepare_run(self, method: EvaluationMethod, has_images: bool) -> None:
        await self._runtime.warm_up(models=method.name != "vote", load_image_tower=has_images)
        await self._runtime.clear_caches()

    def _build_settings(self, method: EvaluationMethod) -> Settings:
        """Naming a source in a method permits it, as listing it in the `sources` setting does."""
        settings = self._settings
        changes: dict[str, Any] = {"sources": (*(settings.sources or ()), *method.sources)}
        if method.kbqa_reward:
            changes["kbqa"] = settings.kbqa.model_copy(update={"reward": method.kbqa_reward})
        return settings.model_copy(update=changes)

    def _compute_key(self, method: EvaluationMethod, index: int) -> str:
        """Return the outcome's journal key. The collection's revision also covers documents and triples."""
        names = {*SelectionSettings.model_fields, *_MODEL_SETTING_NAMES, "encoder", "retrieval", "budgets"}
        names -= {"sources", *{"mcts", "rcts"} - {method.rerank}}
        if method.sources != (EXAMPLES_SOURCE,):
            names |= {*SourceSettings.model_fields, "documents", "sparql", "kbqa"}
        state = self._collection_state
        space = state.spaces.get(self._runtime.encoder.name)
        context = (
            compute_code_digest(),
            self._build_settings(method).model_dump(include=names),
            (state.name, state.revision, space.calibration if space else {}),
            self._database_fingerprint,
            sorted(self._queries.excluded_ids),
            self._request_builder,
        )
        query = self._queries.examples[index], self._queries.requests.get(index)
        return hashlib.sha256(repr((context, method, query)).encode()).hexdigest()

    async def _evaluate_query(
        self, augmenter: Augmenter, client: TargetClient, key: str, method: EvaluationMethod, index: int
    ) -> Outcome:
        query = self._queries.examples[index]
        request = self._request_builder.build_request(query.problem, self._queries.requests.get(index))
        question, turn = _read_question(request, query.problem)
        options = RequestOptions(
            rerank=method.rerank,
            shots=method.shots,
            shot_format=method.shot_format,
            sources=method.sources,
            held_out=HeldOut(query.problem, self._queries.excluded_ids),
            requires_image=False,
            client=key,  # no learned limits are shared, so that an outcome does not depend on the queries' order
        )
        started_at = time.perf_counter()
        baseline = (
            await asyncio.to_thread(self._select_random_examples, query, method)
            if method.name == "random"
            else None
        )
        augmentation = await augmenter.augment_mapping(
            request.body, options, decoded_turn=turn, selection=baseline
        )
        source_answer = next(
            (item.answers[0] for item in augmentation.selection.evidence if item.answers), None
        )
        if method.name == "vote":
            reply = TargetReply(_vote_on_candidates(augmentation))
        else:
            reply = await self._generate_response(client, augmentation, request)
        selection = augmentation.selection
        trace = augmentation.trace
        seconds = time.perf_counter() - started_at
        target_score = score_response(reply.text, query, question)
        source_score = score_response(source_answer, query) if source_answer else 0.0
        return Outcome(
            key=key,
            method=method.name,
            query=query.id,
            reply=reply.text,
            seconds=seconds,
            score=source_score if method.sources == ("kbqa",) else target_score,
            field_scores=score_fields(reply.text, query),
            examples=tuple(example.id for example in selection.examples),
            fallbacks=tuple(trace.messages),
            retryable_fallbacks=tuple(str(fallback) for fallback in trace.fallbacks if fallback.retryable),
            rerank_seconds=trace.seconds.get("rerank", 0),
            scorer_requests=selection.usage.requests,
            scorer_tokens=selection.usage.tokens,
            scorer_rounds=selection.rounds,
            target_tokens=reply.token_count,
            target_score=target_score,
            source_answer=source_answer,
            source_score=source_score,
            source_seconds=max(trace.seconds.get(name, 0) for name in ("retrieve", *method.sources)),
            evidence=len(selection.evidence),
            citations=tuple(list_references(selection.evidence)),
        )

    async def _generate_response(
        self, client: TargetClient, augmentation: Augmentation, request: QueryRequest
    ) -> TargetReply:
        """Return the target's reply. An outage raises, so that the run can be resumed."""
        send = client.send_request if request.is_replay else client.send_with_defaults

        async def call_target() -> TargetAttempt[TargetReply]:
            try:
                reply = await send(
                    request.body | {"messages": augmentation.build_messages(request.body["messages"])}
                )
            except ModelUnavailable:
                raise
            except ModelError as error:
                if not augmentation.has_additions:
                    augmentation.trace.add_fallback("target", str(error))
                return TargetAttempt(TargetReply(), 400, str(error))
            if reply.is_truncated:
                limit = "the request's token limit" if request.is_replay else "reply_tokens"
                augmentation.trace.add_fallback("target", f"reply cut at {limit}", retryable=False)
            return TargetAttempt(reply)

        return await augmentation.send_with_retries(call_target)

    def _select_random_examples(self, query: Example, method: EvaluationMethod) -> Selection:
        eligible_ids = (id for id in self._example_ids if id not in self._queries.excluded_ids)
        ids = queries.sample_ids(eligible_ids, 2 * method.shots, f"{self._settings.seed}:{query.id}")
        sampled_examples = queries.load_examples(self._runtime.database, self._collection_state.name, ids)
        hits = [
            Hit(example, Similarity(0, 0, 0))
            for example in sampled_examples
            if not example.problem.is_duplicate_of(query.problem)
        ]
        return Selection(hits=hits[: method.shots], shot_format=method.shot_format)

    @cached_property
    def _example_ids(self) -> list[str]:
        return queries.list_example_ids(self._runtime.database, self._collection_state.name)

    @cached_property
    def _database_fingerprint(self) -> str:
        """The database's location, because revision numbers are not unique across databases."""
        database = self._settings.database
        return database.get_secret_value() if database else str(self._settings.data_dir.resolve())


@cache
def compute_code_digest() -> str:
    """Hash the source files: in a checkout, prompts and scoring can change without a new version."""
    files = sorted(Path(treeshot.__file__).parent.rglob("[!.]*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _read_question(request: QueryRequest, problem: Problem) -> tuple[ParsedQuestion | None, Turn | None]:
    """Return the parsed text of a replayed question, and the question's turn if all its images are `problem`'s."""
    try:
        location = find_question(request.body, "chat", True)
    except TreeshotError:  # the augmenter reports it as a fallback
        location = None
    if location is None:
        return None, None
    texts = tuple(part for part in location.parts if isinstance(part, str))
    question = question_parser.parse_question(Turn("user", texts)) if request.is_replay else None
    images: dict[object, Image] = {image.to_data_url(): image for image in problem.images}
    if not all(reference.source in images for reference in filter_images(location.parts)):
        return question, None
    parts = tuple(part if isinstance(part, str) else images[part.source] for part in location.parts)
    return question, Turn("user", parts)


def _vote_on_candidates(augmentation: Augmentation) -> str:
    """Return the candidates' majority answer, and make its voters the selection's hits."""
    if augmentation.parsed_question is None:
        return ""
    reply, voters = vote_on_candidates(
        augmentation.parsed_question.problem, augmentation.selection.candidates
    )
    augmentation.selection = replace(augmentation.selection, hits=voters)
    return reply
